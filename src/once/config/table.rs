//! Making a config type from its list of settings.

/// Each setting has the name of its builder method, and is followed by how a value is applied.
///
/// Serde's derive would do, but its error for a bad value does not name the field.
macro_rules! config {
    (
        $(#[$docs:meta])*
        $config:ident for $builder:ty $(where $store:ident)? {
            $($name:ident: $type:ty => $apply:ident,)+
        }
    ) => {
        $(#[$docs])*
        #[derive(Clone, Debug, Default)]
        pub struct $config {
            namespace: Option<String>,
            lease: Option<Text<Duration>>,
            max_run: Option<Text<Duration>>,
            store_timeout: Option<Text<Duration>>,
            max_waiters: Option<usize>,
            max_detached: Option<usize>,
            $($name: Option<$type>,)+
        }

        config!(@both $config, $builder, [$($store)?],
            namespace => borrowed,
            lease => text,
            max_run => text,
            store_timeout => text,
            max_waiters => plain,
            max_detached => plain,
            $($name => $apply,)+
        );
    };

    (@both $config:ident, $builder:ty, [$($store:ident)?], $($name:ident => $apply:ident,)+) => {
        impl$(<$store>)? $builder {
            /// Applies the settings that `config` has, as if their methods were called here. The
            /// others stay as they are, and [`build`](Self::build) checks the ranges.
            pub fn config(self, config: $config) -> Self {
                let mut builder = self;
                $(if let Some(value) = config.$name {
                    builder = config!(@$apply builder, $name, value);
                })+
                builder
            }
        }

        impl<'de> serde::Deserialize<'de> for $config {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                use serde::de::{Error, MapAccess, Visitor};

                struct Table;

                impl<'de> Visitor<'de> for Table {
                    type Value = $config;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str("a table of settings")
                    }

                    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<$config, M::Error> {
                        let mut config = $config::default();
                        while let Some(name) = map.next_key::<String>()? {
                            let named = |error| Error::custom(format_args!("`{name}`: {error}"));
                            match name.as_str() {
                                $(stringify!($name) => {
                                    let value = map.next_value().map_err(named)?;
                                    if config.$name.replace(value).is_some() {
                                        return Err(Error::duplicate_field(stringify!($name)));
                                    }
                                })+
                                _ => {
                                    let known = &[$(stringify!($name)),+];
                                    return Err(Error::unknown_field(&name, known));
                                }
                            }
                        }
                        Ok(config)
                    }
                }

                deserializer.deserialize_map(Table)
            }
        }
    };

    (@plain $builder:ident, $name:ident, $value:ident) => { $builder.$name($value) };
    (@text $builder:ident, $name:ident, $value:ident) => { $builder.$name($value.0) };
    (@borrowed $builder:ident, $name:ident, $value:ident) => { $builder.$name($value.as_str()) };
    (@each $builder:ident, $name:ident, $value:ident) => {
        $value.iter().fold($builder, |builder, item| builder.$name(item.as_str()))
    };
    (@flag $builder:ident, $name:ident, $value:ident) => {{
        $builder.$name = $value;
        $builder
    }};
}

pub(super) use config;
