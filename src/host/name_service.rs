//! Where the C library looks up hosts and users.

use std::ffi::{CStr, c_char, c_int};

/// `files` and `dns` are part of glibc itself since 2.34.
const SOURCES: [(&CStr, &CStr); 6] = [
    (c"hosts", c"files dns"),
    (c"passwd", c"files"),
    (c"group", c"files"),
    (c"initgroups", c"files"),
    (c"services", c"files"),
    (c"protocols", c"files"),
];

/// Keeps glibc from loading the modules that `/etc/nsswitch.conf` lists. They are built for the host's glibc, and can
/// crash a static program, which has its own. Call it before any thread starts.
pub fn use_only_files_and_dns() {
    #[cfg(target_env = "gnu")]
    for (database, sources) in SOURCES {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        // SAFETY: it is declared in <nss.h>, and both strings are static and end with a NUL.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
