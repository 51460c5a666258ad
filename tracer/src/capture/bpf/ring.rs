//! Reads a BPF ring buffer, whose layout is in the kernel's `bpf/ringbuf.rst`.
//!
//! aya's reader maps the ring twice over, which doubles the resident memory, and stores its
//! position after each record, which takes a cache line away from every traced call.

use aya::maps::MapData;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The kernel repeats the ring after its end, so that no record wraps. None is longer than this.
const OVERLAP_BYTES: usize = 64 << 10;
const RELEASED_AT_ONCE: u64 = 32 << 10;
/// What is fetched ahead of a record: about one launch's worth, two records on.
const AHEAD: Range<u64> = 512..896;
const CACHE_LINE: usize = 64;
const HEADER_BYTES: usize = 8;
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;

pub struct Ring {
    map: OwnedFd,
    /// A page that starts with the consumer's position.
    consumer: Mapped,
    /// One that starts with the producer's, and then the records.
    producer: Mapped,
    bytes: u64,
    position: u64,
    released: u64,
    produced: u64,
    front_len: usize,
}

pub enum Front<'a> {
    Record(&'a [u8]),
    /// No record is ready.
    Empty,
    /// One that is still being written holds back later ones.
    Blocked,
}

impl Ring {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        let bytes = map.info()?.max_entries() as usize;
        Ok(Self::over(map.fd().as_fd().try_clone_to_owned()?, bytes)?)
    }

    fn over(map: OwnedFd, bytes: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let consumer = Mapped::new(&map, 0, page, ProtFlags::READ | ProtFlags::WRITE)?;
        let producer = Mapped::new(&map, page, page + bytes + OVERLAP_BYTES, ProtFlags::READ)?;
        Ok(Self {
            map,
            consumer,
            producer,
            bytes: bytes as u64,
            position: 0,
            released: 0,
            produced: 0,
            front_len: 0,
        })
    }

    /// The next record. Its room goes back to the probes only in a later call.
    pub fn next(&mut self) -> Option<&[u8]> {
        if !matches!(self.front(), Front::Record(_)) {
            self.look();
        }
        matches!(self.front(), Front::Record(_)).then(|| self.take())
    }

    /// Learns how far the probes have written, and returns that position.
    pub fn look(&mut self) -> u64 {
        self.produced = self.producer.position().load(Ordering::Acquire);
        self.produced
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// What comes next, of that which had been begun at the latest look.
    pub fn front(&mut self) -> Front<'_> {
        if self.position - self.released >= RELEASED_AT_ONCE {
            self.release();
        }
        while self.position < self.produced {
            let word = self.header().load(Ordering::Acquire);
            let len = (word & !(BUSY | DISCARDED)) as usize;
            if word & BUSY != 0 {
                self.release();
                let is_last = self.position + room_for(len) >= self.produced;
                return if is_last { Front::Empty } else { Front::Blocked };
            }
            if word & DISCARDED == 0 && HEADER_BYTES + len <= OVERLAP_BYTES {
                self.front_len = len;
                return Front::Record(self.record_at(self.position));
            }
            self.position += room_for(len);
        }
        self.release();
        Front::Empty
    }

    /// Takes the record that [`Ring::front`] has just shown.
    pub fn take(&mut self) -> &[u8] {
        let start = self.position;
        self.position += room_for(self.front_len);
        self.fetch_ahead();
        self.record_at(start)
    }

    /// Records are in the cache of the CPU that wrote them. A line that a probe may yet write is
    /// left there.
    fn fetch_ahead(&self) {
        if self.position + AHEAD.end + CACHE_LINE as u64 > self.produced {
            return;
        }
        for distance in AHEAD.step_by(CACHE_LINE) {
            prefetch(self.address_of(self.position + distance));
        }
    }

    fn address_of(&self, position: u64) -> *const u8 {
        self.producer.start.wrapping_add(self.consumer.len + (position & (self.bytes - 1)) as usize)
    }

    fn header(&self) -> &AtomicU32 {
        // SAFETY: every position is aligned, and its address is within the mapping.
        unsafe { &*self.address_of(self.position).cast() }
    }

    fn record_at(&self, position: u64) -> &[u8] {
        let start = self.address_of(position).wrapping_add(HEADER_BYTES);
        // SAFETY: `front_len` fits the overlap, so the record is within the mapping. Nothing writes
        // to it until it is released, which takes `&mut self`.
        unsafe { std::slice::from_raw_parts(start, self.front_len) }
    }

    fn release(&mut self) {
        if self.released != self.position {
            self.released = self.position;
            self.consumer.position().store(self.position, Ordering::Release);
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn prefetch(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 has the instruction, which neither reads nor faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const u8) {}

fn room_for(len: usize) -> u64 {
    (HEADER_BYTES + len).next_multiple_of(8) as u64
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

struct Mapped {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the whole process.
unsafe impl Send for Mapped {}

impl Mapped {
    fn new(map: &OwnedFd, offset: usize, len: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses an address that is not in use.
        let start = unsafe {
            mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, map, offset as u64)
        }?;
        Ok(Self { start: start.cast(), len })
    }

    fn position(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, and lives as long as `self`.
        unsafe { &*self.start.cast() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any more.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// The kernel's side of a ring, played on a plain file.
#[cfg(test)]
pub mod fake {
    use super::*;
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    pub struct Producer {
        file: File,
        bytes: u64,
        position: u64,
    }

    pub fn ring(bytes: usize) -> (Producer, Ring) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * page() + 2 * bytes.max(OVERLAP_BYTES) as u64).unwrap();
        let ring = Ring::over(file.try_clone().unwrap().into(), bytes).unwrap();
        (Producer { file, bytes: bytes as u64, position: 0 }, ring)
    }

    fn page() -> u64 {
        rustix::param::page_size() as u64
    }

    impl Producer {
        /// Writes a record that stays busy. Returns its position, or `None` if the ring is full.
        pub fn reserve(&mut self, record: &[u8]) -> Option<u64> {
            let mut consumed = [0; 8];
            self.file.read_exact_at(&mut consumed, 0).unwrap();
            let start = self.position;
            let end = start + room_for(record.len());
            if end - u64::from_ne_bytes(consumed) >= self.bytes {
                return None;
            }
            self.write(start, &(record.len() as u32 | BUSY).to_ne_bytes());
            let data = 2 * page() + start % self.bytes + HEADER_BYTES as u64;
            self.file.write_all_at(record, data).unwrap();
            self.position = end;
            self.file.write_all_at(&end.to_ne_bytes(), page()).unwrap();
            Some(start)
        }

        pub fn commit(&self, position: u64, len: usize, is_discarded: bool) {
            let flags = if is_discarded { DISCARDED } else { 0 };
            self.write(position, &(len as u32 | flags).to_ne_bytes());
        }

        pub fn send(&mut self, record: &[u8]) -> bool {
            let position = self.reserve(record);
            position.inspect(|position| self.commit(*position, record.len(), false)).is_some()
        }

        fn write(&self, position: u64, bytes: &[u8]) {
            self.file.write_all_at(bytes, 2 * page() + position % self.bytes).unwrap();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fake::ring;

    #[test]
    fn a_busy_record_holds_back_later_ones_and_a_discarded_one_is_skipped() {
        let (mut producer, mut ring) = ring(4096);
        let first = producer.reserve(b"first").unwrap();
        let discarded = producer.reserve(b"discarded").unwrap();
        producer.commit(discarded, 9, true);
        producer.send(b"last");
        assert_eq!(ring.next(), None);
        producer.commit(first, 5, false);
        assert_eq!(ring.next(), Some(&b"first"[..]));
        assert_eq!(ring.next(), Some(&b"last"[..]));
        assert_eq!(ring.next(), None);
    }

    #[test]
    fn records_come_whole_lap_after_lap_and_their_room_goes_back() {
        let (mut producer, mut ring) = ring(4096);
        let record = |number: usize| vec![number as u8; 1 + number % 300];
        let mut sent = 0;
        let mut received = 0;
        for _lap in 0..20 {
            while producer.send(&record(sent)) {
                sent += 1;
            }
            assert!(sent > received, "the ring has stayed full");
            while let Some(bytes) = ring.next() {
                assert_eq!(bytes, record(received));
                received += 1;
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn the_record_that_is_being_read_cannot_be_overwritten() {
        let (mut producer, mut ring) = ring(128 << 10);
        while producer.send(&[1; 40 << 10]) {}
        let record = ring.next().unwrap();
        assert!(!producer.send(&[2; 40 << 10]));
        assert_eq!(record, [1; 40 << 10]);
    }
}
