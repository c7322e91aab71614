//! Whether a new submit could be claimed now.
