//! Keeps `cufile.log` out of the working directory.
//!
//! Only `CUFILE_LOGFILE_PATH` does that in every case: a driver that fails to start writes its log
//! before it applies what `cuFileSetParameterString` was given.

/// Discards the log unless the user has named a file for it.
pub(super) fn redirect() {
    if std::env::var_os("CUFILE_LOGFILE_PATH").is_none() {
        ferrolane_uct::add_variable(c"CUFILE_LOGFILE_PATH=/dev/null");
    }
}
