//! Runs a compiled MiniLM, or another BERT, on some tokens, and prints the start of the first token's embedding.
//! See docs/guides/embedding.md.

mod onnxruntime;

use onnxruntime::{Api, Handle, INT64, LOG_WARNINGS};
use std::error::Error;
use std::ffi::{CStr, CString};
use std::process::ExitCode;
use std::ptr::{null, null_mut};
use std::slice;

const SHOWN_VALUES: usize = 8;

type Outcome<T> = Result<T, Box<dyn Error>>;

fn open_session(ort: &Api, env: Handle, library: &CStr, model: &CStr) -> Outcome<Handle> {
    let (mut devices, mut count, mut options, mut session) = (null(), 0, null_mut(), null_mut());
    unsafe {
        ort.check((ort.RegisterExecutionProviderLibrary)(env, c"IREE".as_ptr(), library.as_ptr()))?;
        ort.check((ort.GetEpDevices)(env, &mut devices, &mut count))?;
        // The first of ortkiln's devices is the CPU, with all its cores.
        let is_ours = |device: &&Handle| CStr::from_ptr((ort.EpDevice_EpName)(**device)) == c"IREE";
        let device = slice::from_raw_parts(devices, count).iter().find(is_ours).ok_or("ortkiln has no device")?;
        ort.check((ort.CreateSessionOptions)(&mut options))?;
        ort.check((ort.SessionOptionsAppendExecutionProvider_V2)(options, env, device, 1, null(), null(), 0))?;
        // Without this, what ortkiln cannot run goes to the CPU provider.
        ort.check((ort.AddSessionConfigEntry)(options, c"session.disable_cpu_ep_fallback".as_ptr(), c"1".as_ptr()))?;
        ort.check((ort.CreateSession)(env, model.as_ptr(), options, &mut session))?;
        (ort.ReleaseSessionOptions)(options);
    }
    Ok(session)
}

fn embed(ort: &Api, session: Handle, tokens: &[i64]) -> Outcome<Vec<f32>> {
    let names = [c"input_ids", c"attention_mask", c"token_type_ids", c"last_hidden_state"].map(CStr::as_ptr);
    let mut rows = [tokens.to_vec(), vec![1; tokens.len()], vec![0; tokens.len()]];
    let (shape, bytes) = ([1, tokens.len() as i64], size_of_val(tokens));
    let (mut memory, mut inputs, mut output) = (null_mut(), [null_mut(); 3], null_mut());
    let (mut data, mut size) = (null(), 0);
    unsafe {
        ort.check((ort.CreateCpuMemoryInfo)(0, 0, &mut memory))?;
        for (row, input) in rows.iter_mut().zip(&mut inputs) {
            let create = ort.CreateTensorWithDataAsOrtValue;
            ort.check(create(memory, row.as_mut_ptr(), bytes, shape.as_ptr(), 2, INT64, input))?;
        }
        ort.check((ort.Run)(session, null_mut(), names.as_ptr(), inputs.as_ptr(), 3, &names[3], 1, &mut output))?;
        ort.check((ort.GetTensorMutableData)(output, &mut data))?;
        ort.check((ort.GetTensorSizeInBytes)(output, &mut size))?;
        let embeddings = slice::from_raw_parts(data, size / size_of::<f32>()).to_vec();
        for value in inputs.into_iter().chain([output]) {
            (ort.ReleaseValue)(value);
        }
        (ort.ReleaseMemoryInfo)(memory);
        Ok(embeddings)
    }
}

fn run() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, library, model, tokens] = &arguments[..] else {
        return Err("usage: embed ORTKILN_LIBRARY MODEL TOKEN,TOKEN...".into());
    };
    let tokens = tokens.split(',').map(|token| token.trim().parse()).collect::<Result<Vec<i64>, _>>()?;
    let (ort, mut env) = (Api::load()?, null_mut());
    ort.check(unsafe { (ort.CreateEnv)(LOG_WARNINGS, c"embed".as_ptr(), &mut env) })?;
    let session = open_session(&ort, env, &CString::new(&**library)?, &CString::new(&**model)?)?;
    let shown: Vec<String> = embed(&ort, session, &tokens)?.iter().take(SHOWN_VALUES).map(f32::to_string).collect();
    println!("last_hidden_state: {}", shown.join(" "));
    unsafe {
        (ort.ReleaseSession)(session);
        (ort.ReleaseEnv)(env);
    }
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
