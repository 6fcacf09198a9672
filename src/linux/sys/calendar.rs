//! Dates in the node's time zone, through the C library.

use std::{ffi::CString, mem::zeroed};

use nix::libc;

/// `2024-03-02 08:30`, from seconds since 1970.
#[allow(unsafe_code)]
pub fn spell(time: u64) -> String {
    // SAFETY: any bytes are a `tm`, and the call writes only to that.
    let local = unsafe {
        let mut local: libc::tm = zeroed();
        libc::localtime_r(&time.try_into().unwrap_or(0), &mut local);
        local
    };
    let (year, month) = (i64::from(local.tm_year) + 1900, local.tm_mon + 1);
    format!(
        "{year}-{month:02}-{:02} {:02}:{:02}",
        local.tm_mday, local.tm_hour, local.tm_min
    )
}

/// Seconds since 1970, if all of `text` is a date that there is, in `strptime`'s `format`.
#[allow(unsafe_code)]
pub fn parse(text: &str, format: &str) -> Option<u64> {
    let (text, format) = (CString::new(text).ok()?, CString::new(format).ok()?);
    // SAFETY: both strings end with a NUL, and what strptime returns is null or points into the first.
    unsafe {
        let mut local = libc::tm {
            tm_isdst: -1,
            ..zeroed()
        };
        let rest = libc::strptime(text.as_ptr(), format.as_ptr(), &mut local);
        let day = local.tm_mday;
        let time = (!rest.is_null() && *rest == 0).then(|| libc::mktime(&mut local))?;
        // The 30th of February would pass for a day in March.
        time.try_into().ok().filter(|_| local.tm_mday == day)
    }
}
