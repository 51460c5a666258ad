//! Launches per kernel.

use indexmap::IndexMap;
use smol_str::SmolStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelId(usize);

#[derive(Default)]
pub struct Kernel {
    /// Successful, and outside a stream capture.
    pub launches: u64,
    /// Runs inside replayed graphs.
    pub graph_launches: u64,
    pub failed_launches: u64,
    /// Host-side time in the calls that `launches` counts.
    pub total_ns: u64,
    /// Where the handle of its latest launch was looked up.
    pub module: Option<u64>,
}

/// By symbol. `None` stands for all whose name is not known.
#[derive(Default)]
pub struct Kernels(IndexMap<Option<SmolStr>, Kernel, foldhash::fast::RandomState>);

impl Kernels {
    pub fn id(&mut self, symbol: Option<&SmolStr>) -> KernelId {
        let entry = self.0.entry(symbol.cloned());
        let id = KernelId(entry.index());
        entry.or_default();
        id
    }

    pub fn get_mut(&mut self, id: KernelId) -> &mut Kernel {
        &mut self.0[id.0]
    }

    pub fn symbol(&self, id: KernelId) -> Option<&SmolStr> {
        self.0.get_index(id.0)?.0.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Option<&SmolStr>, &Kernel)> {
        self.0.iter().map(|(symbol, kernel)| (symbol.as_ref(), kernel))
    }
}
