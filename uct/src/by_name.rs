//! Enums that later releases add to travel by name, so their order is free and no value is an error.

use std::fmt::Display;

use serde::{
    Deserialize, Deserializer, Serializer,
    de::{DeserializeOwned, value},
};

pub(crate) trait Named: DeserializeOwned {
    /// What a name that this release does not know stands for.
    const OTHER: Self;

    /// The one that serde has for the variant.
    fn name(&self) -> impl Display;
}

pub(crate) fn serialize<S: Serializer>(value: &impl Named, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&value.name())
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Named>(from: D) -> Result<T, D::Error> {
    let name = value::StringDeserializer::<value::Error>::new(String::deserialize(from)?);
    Ok(T::deserialize(name).unwrap_or(T::OTHER))
}
