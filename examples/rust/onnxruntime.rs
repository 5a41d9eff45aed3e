//! The part of ONNX Runtime's C API that the example uses. A binding such as the crate `ort` takes its place.

use std::ffi::{CStr, c_char, c_int, c_void};

pub type Handle = *mut c_void;
pub type Names = *const *const c_char;

pub const LOG_WARNINGS: c_int = 2;
pub const INT64: c_int = 7;
const API_VERSION: u32 = 24;

#[must_use]
#[repr(transparent)]
pub struct Status(Handle);

#[link(name = "onnxruntime")]
unsafe extern "C" {
    fn OrtGetApiBase() -> *const extern "C" fn(u32) -> *const Handle;
}

/// Each function, by its position in the struct `OrtApi`. Releases only append to that.
macro_rules! api {
    ($($position:literal $name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Api { $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)* }

        impl Api {
            pub fn load() -> Result<Api, String> {
                let table = unsafe { (*OrtGetApiBase())(API_VERSION) };
                if table.is_null() {
                    return Err("ortkiln needs ONNX Runtime 1.24 or later".into());
                }
                Ok(unsafe { Api { $($name: std::mem::transmute(*table.add($position)),)* } })
            }
        }
    };
}

api! {
    2 GetErrorMessage(Handle) -> *const c_char;
    3 CreateEnv(c_int, *const c_char, *mut Handle) -> Status;
    7 CreateSession(Handle, *const c_char, Handle, *mut Handle) -> Status;
    9 Run(Handle, Handle, Names, *const Handle, usize, Names, usize, *mut Handle) -> Status;
    10 CreateSessionOptions(*mut Handle) -> Status;
    49 CreateTensorWithDataAsOrtValue(Handle, *mut i64, usize, *const i64, usize, c_int, *mut Handle) -> Status;
    51 GetTensorMutableData(Handle, *mut *const f32) -> Status;
    69 CreateCpuMemoryInfo(c_int, c_int, *mut Handle) -> Status;
    92 ReleaseEnv(Handle) -> ();
    93 ReleaseStatus(Handle) -> ();
    94 ReleaseMemoryInfo(Handle) -> ();
    95 ReleaseSession(Handle) -> ();
    96 ReleaseValue(Handle) -> ();
    100 ReleaseSessionOptions(Handle) -> ();
    130 AddSessionConfigEntry(Handle, *const c_char, *const c_char) -> Status;
    301 RegisterExecutionProviderLibrary(Handle, *const c_char, *const c_char) -> Status;
    303 GetEpDevices(Handle, *mut *const Handle, *mut usize) -> Status;
    304 SessionOptionsAppendExecutionProvider_V2(Handle, Handle, *const Handle, usize, Names, Names, usize) -> Status;
    312 EpDevice_EpName(Handle) -> *const c_char;
    318 GetTensorSizeInBytes(Handle, *mut usize) -> Status;
}

impl Api {
    pub fn check(&self, Status(status): Status) -> Result<(), String> {
        if status.is_null() {
            return Ok(());
        }
        let message = unsafe { CStr::from_ptr((self.GetErrorMessage)(status)) }.to_string_lossy().into_owned();
        unsafe { (self.ReleaseStatus)(status) };
        Err(message)
    }
}
