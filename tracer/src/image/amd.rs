//! The extent of Clang's offload bundles, in which HIP code travels.

use super::Bytes;

pub const BUNDLE_MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub const COMPRESSED_MAGIC: &[u8] = b"CCOB";
const MAX_ENTRIES: u64 = 1024;

pub fn declared_bytes(bytes: Bytes) -> Option<u64> {
    if *bytes.read(0, 4) == *COMPRESSED_MAGIC {
        return match bytes.u16(4)? {
            2 => bytes.u32(8).map(u64::from),
            3 => bytes.u64(8),
            _ => None,
        };
    }
    let count = bytes.u64(BUNDLE_MAGIC.len() as u64).filter(|count| *count <= MAX_ENTRIES)?;
    let (mut entry, mut end) = (BUNDLE_MAGIC.len() as u64 + 8, 0);
    for _ in 0..count {
        let fields = bytes.slice(entry, 24);
        end = end.max(fields.u64(0)?.checked_add(fields.u64(8)?)?);
        entry = (entry + 24).checked_add(fields.u64(16)?).filter(|next| *next <= bytes.len())?;
    }
    Some(end.max(entry))
}
