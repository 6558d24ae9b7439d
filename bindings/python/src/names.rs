//! Addresses and keys, which pickle.

use std::hash::{DefaultHasher, Hash, Hasher};

use pyo3::{exceptions::PyTypeError, prelude::*, pybacked::PyBackedBytes, types::PyType};

use crate::error::Result;

macro_rules! portable {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It pickles. The constructor, and each call that takes one, reads what `str` or `bytes`
        /// makes of it. `repr` leaves the secret out.
        #[pyclass(frozen, eq, module = "ferrolane")]
        #[derive(PartialEq)]
        pub(crate) struct $name(pub ferrolane::$name);

        impl $name {
            /// Reads an argument: one of these, its text or its bytes.
            pub(crate) fn of(given: &Bound<'_, PyAny>) -> Result<ferrolane::$name> {
                if let Ok(it) = given.cast::<Self>() {
                    Ok(it.get().0.to_owned())
                } else if let Ok(text) = given.extract::<String>() {
                    Ok(text.parse()?)
                } else if let Ok(bytes) = given.extract::<PyBackedBytes>() {
                    Ok(ferrolane::$name::from_bytes(&bytes)?)
                } else {
                    let (wanted, found) = (stringify!($name), given.get_type().name()?);
                    let message = format!("expected {wanted}, str or bytes, not {found}");
                    Err(PyTypeError::new_err(message).into())
                }
            }
        }

        #[pymethods]
        impl $name {
            #[new]
            fn new(encoded: &Bound<'_, PyAny>) -> Result<Self> {
                Self::of(encoded).map(Self)
            }

            /// Its bytes.
            fn __bytes__(&self) -> Vec<u8> {
                self.0.to_bytes()
            }

            fn __str__(&self) -> String {
                self.0.to_string()
            }

            fn __repr__(&self) -> String {
                format!("{:?}", self.0)
            }

            fn __hash__(&self) -> u64 {
                let mut hasher = DefaultHasher::new();
                self.0.to_bytes().hash(&mut hasher);
                hasher.finish()
            }

            fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
                (py.get_type::<Self>(), (self.0.to_bytes(),))
            }
        }
    };
}

portable! {
    /// How to reach a worker. It holds a secret: whoever has it can connect.
    Address
}

portable! {
    /// Lets a connected peer import a region. It goes stale when the region is revoked.
    Key
}
