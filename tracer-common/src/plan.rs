//! A plan tells the generic probes what to copy for one function. The attach cookie selects it.

pub const MAX_PLANS: u32 = 4096;
/// A thread can have one open call in each layer, each made by the one above it.
pub const LAYERS: u16 = 5;
pub const DRIVER_LAYER: u16 = 0;
/// Its calls are nobody's parent, since most are not recorded.
pub const RUNTIME_LAYER: u16 = 1;
pub const COLLECTIVE_LAYER: u16 = 3;
pub const MAX_READS: usize = 9;
/// That of the last read, which a plan with [`Plan::ARGUMENTS`] does not have.
pub const ARGUMENT_SPAN: usize = MAX_READS;
/// The most that one read copies.
pub const MAX_READ_BYTES: usize = 4096;
/// With its NUL. It leaves room for the reads that follow.
pub const MAX_TEXT_BYTES: usize = 3072;

shared_struct! {
    /// Where a value lies in a record.
    #[derive(PartialEq, Eq)]
    pub struct Place {
        /// Span 0 holds the registers, and span `n + 1` what read `n` copied.
        pub span: u16,
        pub offset: u16,
    }
}

shared_struct! {
    /// One copy from the target's memory.
    pub struct Read {
        /// Holds the address to read from.
        pub pointer: Place,
        /// Holds the number of elements, for [`Read::ARRAY`].
        pub count: Place,
        /// Added to the address.
        pub skip: u16,
        /// Bytes to copy, or the size of one element.
        pub size: u16,
        pub kind: u16,
    }
}

impl Read {
    pub const BYTES: u16 = 0;
    pub const TEXT: u16 = 1;
    pub const ARRAY: u16 = 2;
}

shared_struct! {
    pub struct Plan {
        /// `reads[..entry_reads]` run at entry, and the rest up to `all_reads` at return.
        pub entry_reads: u16,
        pub all_reads: u16,
        /// Index into [`Losses`](crate::Losses).
        pub loss_counter: u16,
        pub flags: u16,
        /// Of its library: [`DRIVER_LAYER`], or a higher one below [`LAYERS`].
        pub layer: u16,
        /// Which [`budget`](crate::budget) pays for a stack at entry.
        pub stack_budget: u16,
        /// Holds an allocation's size or a factor of it, or the handle of what is launched.
        pub subject: Place,
        /// With [`Plan::ARGUMENTS`]: holds the address of the pointers to a kernel's arguments.
        pub arguments: Place,
        /// With [`Plan::MAY_REPEAT`]: the spans up to this one hold all that decides the result.
        pub last_deciding_span: u16,
        /// With [`Plan::SETS_ATTRIBUTE`]: hold which attribute of the `subject` is set, and to what.
        pub attribute: Place,
        pub attribute_value: Place,
        pub reads: [Read; MAX_READS],
    }
}

impl Plan {
    /// A successful call gives way to rarer ones when the rings are nearly full.
    pub const BULK: u16 = 1;
    pub const HOLD_AT_ENTRY: u16 = 1 << 1;
    pub const HOLD_AT_RETURN: u16 = 1 << 2;
    pub const HOLD_AT_FAILURE: u16 = 1 << 3;
    /// Hold at entry if a string did not fit, so that the rest can be read.
    pub const HOLD_FOR_LONG_TEXT: u16 = 1 << 4;
    /// Send no record if the result is success or "not ready", and came quickly. In
    /// [`RUNTIME_LAYER`], send just the failures and the call after each.
    pub const ONLY_FAILURES: u16 = 1 << 5;
    pub const STACK_AT_ENTRY: u16 = 1 << 6;
    pub const STACK_AT_FAILURE: u16 = 1 << 7;
    /// Measure the thread's CPU time in the call.
    pub const CPU_TIME: u16 = 1 << 8;
    /// A call that gets no stack at entry has its fingerprint instead.
    pub const FINGERPRINT: u16 = 1 << 9;
    /// Ignore a call whose first argument is a code of success.
    pub const NOT_FOR_SUCCESS: u16 = 1 << 10;
    /// Copy the start of each of a kernel's arguments into [`ARGUMENT_SPAN`].
    pub const ARGUMENTS: u16 = 1 << 11;
    /// Decline the return probe of most calls that repeat one which succeeded.
    pub const MAY_REPEAT: u16 = 1 << 12;
    /// After it, any launch of the process may fail that did not before.
    pub const CHANGES_LAUNCHES: u16 = 1 << 13;
    /// After it, those of one kernel may.
    pub const SETS_ATTRIBUTE: u16 = 1 << 14;
    pub const HOLDS: u16 = Self::HOLD_AT_ENTRY
        | Self::HOLD_AT_RETURN
        | Self::HOLD_AT_FAILURE
        | Self::HOLD_FOR_LONG_TEXT;
}
