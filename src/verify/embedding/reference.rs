//! The embedding in f64.

pub fn gather_rows(table: &[f64], indices: &[u32], width: usize) -> Vec<f64> {
    let row =
        |&index| (0..width).map(move |column| table.get(index as usize * width + column).map_or(0.0, |&value| value));
    indices.iter().flat_map(row).collect()
}

pub fn scatter_add_rows(rows: &[f64], indices: &[u32], table: &mut [f64], width: usize) {
    for (row, &index) in rows.chunks(width).zip(indices) {
        if let Some(sums) = table.chunks_mut(width).nth(index as usize) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    }
}
