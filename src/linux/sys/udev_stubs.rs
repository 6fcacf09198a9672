//! Empty stand-ins for libudev, which let the program be linked statically. `libhwloc.a` calls
//! these functions to describe disks, which we never look at, and there is no static libudev.

#![allow(unsafe_code)]

macro_rules! null_functions {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> *const std::ffi::c_void {
            std::ptr::null()
        }
    )*};
}

null_functions!(
    udev_new,
    udev_unref,
    udev_device_new_from_subsystem_sysname,
    udev_device_get_property_value,
    udev_device_unref
);
