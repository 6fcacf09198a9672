//! PCI addresses, by which GPUs are known. Pure.

/// Whether the text looks like a PCI address, such as `0000:3b:00.0`.
pub fn is_address(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_hexdigit() || b":.".contains(&byte);
    text.bytes().all(is_allowed) && text.matches(':').count() == 2
}

/// Rewrites a PCI address in the kernel's form, `0000:3b:00.0`. Other tools write it differently:
/// `nvidia-smi` prints `00000000:3B:00.0`, `lspci` prints `3b:00.0`, and NVIDIA's driver logs
/// `0000:3b:00`.
pub fn normalize_address(text: &str) -> Option<String> {
    let (place, function) = text.split_once('.').unwrap_or((text, "0"));
    let parts: Vec<_> = place.split(':').collect();
    let (domain, bus, device) = match parts[..] {
        [domain, bus, device] => (domain, bus, device),
        [bus, device] if text.contains('.') => ("0", bus, device),
        _ => return None,
    };
    let number = |digits, most| u32::from_str_radix(digits, 16).ok().filter(|&n| n <= most);
    Some(format!(
        "{:04x}:{:02x}:{:02x}.{:x}",
        number(domain, u32::MAX)?,
        number(bus, 0xff)?,
        number(device, 0x1f)?,
        number(function, 7)?
    ))
}
