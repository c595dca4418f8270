//! The table of ops, which holds every kernel against a reference in F64.
