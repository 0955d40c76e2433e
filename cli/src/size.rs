//! Amounts of memory, as people write them.

/// `GB` is 10^9 bytes, and `GiB` or `G` is 2^30. A bare number is bytes.
pub fn parse(text: &str) -> Result<usize, String> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
    let unit = unit.to_ascii_lowercase();
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix)).map_or(0, |index| index + 1);
    let base: Option<f64> = match &unit[power.min(1)..] {
        "b" => Some(1000.0),
        "" | "ib" => Some(1024.0),
        _ => None,
    };
    match number.trim().parse::<f64>().ok().zip(base).map(|(number, base)| number * base.powi(power as i32)) {
        Some(bytes) if bytes >= 1024.0 => Ok(bytes as usize),
        _ => Err("give a size with its unit, such as 12GiB or 800MB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn units_are_decimal_or_binary_as_written() {
        let sizes = ["12GiB", "12 g", "2.8GB", "800mb", "4096"].map(|text| parse(text).unwrap());
        assert_eq!(sizes, [12 << 30, 12 << 30, 2_800_000_000, 800_000_000, 4096]);
        assert!(["12", "GiB", "1,5GB", "-1GB", "12 gigs", "1é"].iter().all(|text| parse(text).is_err()));
    }
}
