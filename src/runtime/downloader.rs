//! Copies tensors to the host's memory while the device and the caller go on with their work.
//!
//! The bytes cross on a second stream, into a few stages of pinned memory. Moving them on into fresh pageable memory is
//! several times slower, because each page faults, so a thread of its own does that.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};

use crate::device::{Device, Executor};
use crate::driver::{DownloadStream, StagingBuffer, Status};
use crate::{Result, Tensor};

const STAGES: usize = 16;
const PAGE_BYTES: usize = 4096;

/// Starts the downloads of one device.
pub struct Downloader {
    device: Device,
    /// Without a pipeline, `start` blocks until the download is complete.
    pipeline: Option<Pipeline>,
}

/// The bytes of some tensors, one after another, which may still be on their way.
pub struct Download {
    bytes: Arc<Arrival>,
    /// The stream and the job queue of the pipeline that it came through, if any.
    origin: Option<(Arc<DownloadStream>, Weak<Sender<WorkerJob>>)>,
}

type Arrival = OnceLock<Result<Vec<u8>, Status>>;

struct Pipeline {
    stream: Arc<DownloadStream>,
    jobs: Arc<Sender<WorkerJob>>,
    /// The stages that the worker has emptied.
    empty: Receiver<StagingBuffer>,
    /// The bytes of the download that was started last.
    latest: Weak<Arrival>,
    /// Whether a download has started since the last fence.
    is_ahead: bool,
    /// Dropped last: it ends once `jobs` is closed.
    _worker: Joined,
}

enum WorkerJob {
    /// Gathers the bytes of `sources` from the stages, which keep coming until their channel closes.
    Gather { sources: Vec<Tensor>, stages: Receiver<StagingBuffer>, into: Arc<Arrival> },
    /// Frees the bytes on the worker, because returning hundreds of megabytes to the system takes as long as generating
    /// several tokens.
    Free(Arc<Arrival>),
}

impl Downloader {
    /// For a GPU it pins about `pinned_bytes` of the host's memory. With none, or if the runtime cannot, downloads block.
    pub fn new(device: &Device, pinned_bytes: usize) -> Self {
        let pipeline = Pipeline::new(device, pinned_bytes).unwrap_or_else(|error| {
            tracing::warn!("copies to the host will hold up the device: {error}");
            None
        });
        Self { device: device.clone(), pipeline }
    }

    /// Starts to download what `tensors` hold after the work that is queued so far. Later work may change them only
    /// after a [`fence`](Self::fence), or the bytes are unspecified.
    ///
    /// It blocks while the pinned memory is full. Tensors that are strided or on another device are read at once.
    pub fn start(&mut self, tensors: Vec<Tensor>) -> Result<Download> {
        let can_stream = tensors.iter().all(|tensor| *tensor.device() == self.device && tensor.is_contiguous());
        if let Some(pipeline) = self.pipeline.as_mut().filter(|_| can_stream) {
            return pipeline.start(tensors);
        }
        let mut bytes = vec![0; tensors.iter().map(Tensor::bytes).sum()];
        let mut rest = &mut bytes[..];
        for tensor in &tensors {
            tensor.read_bytes(rest.split_off_mut(..tensor.bytes()).expect("there is room for all"))?;
        }
        Ok(Download { bytes: Arc::new(Ok(bytes).into()), origin: None })
    }

    /// Makes the device's later work wait until the downloads so far have read their tensors. The caller does not wait.
    pub fn fence(&mut self) -> Result<()> {
        if let Some(pipeline) = self.pipeline.as_mut().filter(|pipeline| pipeline.is_ahead) {
            pipeline.stream.precede_work()?;
            pipeline.is_ahead = false;
        }
        Ok(())
    }

    /// Whether all downloads have arrived, so that the pinned memory is free.
    pub fn is_idle(&self) -> bool {
        let latest = self.pipeline.as_ref().and_then(|pipeline| pipeline.latest.upgrade());
        latest.is_none_or(|bytes| bytes.get().is_some())
    }
}

impl Download {
    /// Blocks until the bytes have arrived.
    pub fn wait(&self) -> Result<&[u8]> {
        self.bytes.wait().as_deref().map_err(|&status| {
            let (stream, _) = self.origin.as_ref().expect("only a pipeline fails late");
            stream.error(status)
        })
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(jobs) = self.origin.as_ref().and_then(|(_, jobs)| jobs.upgrade()) {
            // Without a worker the bytes are freed here.
            let _ = jobs.send(WorkerJob::Free(std::mem::take(&mut self.bytes)));
        }
    }
}

impl Pipeline {
    fn new(device: &Device, pinned_bytes: usize) -> Result<Option<Self>> {
        let (Executor::Gpu(driver), 1..) = (device.executor(), pinned_bytes) else { return Ok(None) };
        let stream = DownloadStream::new(driver)?;
        let ((jobs, inbox), (emptied, empty)) = (channel(), channel());
        for _ in 0..STAGES {
            let stage = StagingBuffer::new(&stream, pinned_bytes.div_ceil(STAGES).next_multiple_of(PAGE_BYTES))?;
            emptied.send(stage).expect("the receiver is here");
        }
        let _worker = Joined(Some(thread::spawn(move || work(&inbox, &emptied))));
        Ok(Some(Self { stream, jobs: Arc::new(jobs), empty, latest: Weak::new(), is_ahead: false, _worker }))
    }

    fn start(&mut self, sources: Vec<Tensor>) -> Result<Download> {
        const WORKER: &str = "the worker runs as long as the pipeline";
        let range = |tensor: &Tensor| tensor.as_ptr().addr()..tensor.as_ptr().addr() + tensor.bytes();
        let mut unread = VecDeque::from_iter(sources.iter().filter(|tensor| !tensor.is_empty()).map(range));
        self.stream.follow_work()?;

        let (bytes, (filled, stages)) = (Arc::new(Arrival::new()), channel());
        self.jobs.send(WorkerJob::Gather { sources, stages, into: bytes.clone() }).expect(WORKER);
        (self.latest, self.is_ahead) = (Arc::downgrade(&bytes), true);
        while !unread.is_empty() {
            let mut stage = self.empty.recv().expect(WORKER);
            // SAFETY: the ranges are those of tensors, which the worker holds until it has waited for the last stage.
            let queued = unsafe { stage.fill(&mut unread) };
            filled.send(stage).expect(WORKER);
            queued?;
        }
        Ok(Download { bytes, origin: Some((self.stream.clone(), Arc::downgrade(&self.jobs))) })
    }
}

fn work(jobs: &Receiver<WorkerJob>, emptied: &Sender<StagingBuffer>) {
    for job in jobs {
        match job {
            WorkerJob::Gather { sources, stages, into } => {
                let (mut bytes, mut outcome) = (Vec::with_capacity(sources.iter().map(Tensor::bytes).sum()), Ok(()));
                for stage in stages {
                    outcome = outcome.and(stage.wait().map(|arrived| bytes.extend_from_slice(arrived)));
                    // Once the pipeline is closing, the stage is freed here.
                    let _ = emptied.send(stage);
                }
                into.get_or_init(|| outcome.map(|()| bytes));
            }
            WorkerJob::Free(bytes) => drop(bytes),
        }
    }
}

/// A thread that is waited for when this is dropped, so that it is not inside the runtime when the process ends.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // A panic has been reported already.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
