//! The part of libfabric's ABI that is used here. A test compares it with the installed headers.
//!
//! Nearly all of libfabric's calls are inline functions over tables of pointers. Structures that
//! libfabric allocates are declared only as far as they are read. Those that we allocate end in
//! zeros, for the fields that later versions add.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

pub(crate) const FI_MSG: u64 = 1 << 1;
pub(crate) const FI_RMA: u64 = 1 << 2;
pub(crate) const FI_ATOMIC: u64 = 1 << 4;
pub(crate) const FI_READ: u64 = 1 << 8;
pub(crate) const FI_WRITE: u64 = 1 << 9;
pub(crate) const FI_RECV: u64 = 1 << 10;
pub(crate) const FI_SEND: u64 = 1 << 11;
pub(crate) const FI_REMOTE_READ: u64 = 1 << 12;
pub(crate) const FI_REMOTE_WRITE: u64 = 1 << 13;
pub(crate) const FI_COMPLETION: u64 = 1 << 24;
pub(crate) const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub(crate) const FI_HMEM: u64 = 1 << 47;
pub(crate) const FI_CONTEXT2: u64 = 1 << 52;
pub(crate) const FI_CONTEXT: u64 = 1 << 59;

pub(crate) const FI_MR_LOCAL: c_int = 1 << 2;
pub(crate) const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub(crate) const FI_MR_ALLOCATED: c_int = 1 << 5;
pub(crate) const FI_MR_PROV_KEY: c_int = 1 << 6;
pub(crate) const FI_MR_ENDPOINT: c_int = 1 << 9;
pub(crate) const FI_MR_HMEM: c_int = 1 << 10;
/// `FI_MR_DMABUF`, a flag of one registration. Since 1.20, so older headers cannot confirm it.
pub(crate) const MR_DMABUF: u64 = 1 << 40;

pub(crate) const FI_ADDR_UNSPEC: u64 = u64::MAX;
pub(crate) const FI_EP_RDM: c_int = 3;
pub(crate) const FI_THREAD_SAFE: c_int = 1;
pub(crate) const FI_PROGRESS_MANUAL: c_int = 2;
pub(crate) const FI_RM_ENABLED: c_int = 2;
pub(crate) const FI_BUS_PCI: c_int = 1;
pub(crate) const FI_CQ_FORMAT_MSG: c_int = 2;
pub(crate) const FI_WAIT_NONE: c_int = 0;
pub(crate) const FI_WAIT_FD: c_int = 3;
pub(crate) const FI_WAIT_POLLFD: c_int = 6;
pub(crate) const FI_GETWAIT: c_int = 5;
pub(crate) const FI_ENABLE: c_int = 6;
pub(crate) const FI_HMEM_CUDA: c_int = 1;
pub(crate) const FI_OPT_ENDPOINT: c_int = 0;
/// Since 1.18, so older headers cannot confirm it.
pub(crate) const CUDA_API_PERMITTED: c_int = 10;

pub(crate) const FI_EAVAIL: c_int = 259;
pub(crate) const FI_ENOKEY: c_int = 266;
pub(crate) const FI_EOVERRUN: c_int = 268;

pub(crate) const FI_UINT32: c_int = 5;
pub(crate) const FI_UINT64: c_int = 7;
pub(crate) const FI_SUM: c_int = 2;
pub(crate) const FI_BOR: c_int = 6;
pub(crate) const FI_BAND: c_int = 7;
pub(crate) const FI_BXOR: c_int = 9;
pub(crate) const FI_ATOMIC_WRITE: c_int = 11;
pub(crate) const FI_CSWAP: c_int = 12;

pub(crate) type Ptr = *mut c_void;
/// Words that are not used here.
type Skip<const N: usize> = [usize; N];

/// `fi_mr_dmabuf`, of 1.20.
#[repr(C)]
pub(crate) struct DmaBuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: usize,
}

/// The start of `fi_cxi_dom_ops`, whose header is installed only with that provider.
#[repr(C)]
pub(crate) struct CxiDomainCalls {
    _others: Skip<2>,
    pub enable_hybrid_mr_desc: unsafe extern "C" fn(*mut fid, bool) -> c_int,
}

/// Declares C structures, and lists their fields for the test. Names with `_` in front are padding.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types)]
            pub(crate) struct $name { $(pub $field: $type),+ }
        )+

        /// Each field's structure, name, offset and size.
        #[cfg(test)]
        const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            stringify!($field),
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        )),+),+];
    };
}

structures! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        _dest_addrlen: Skip<1>, src_addr: *const u8, _peer: Skip<2>,
        tx_attr: *mut fi_tx_attr, _rx_attr: Skip<1>, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr {
        _caps: Skip<2>, op_flags: u64, _orders: Skip<2>, inject_size: usize, size: usize,
        iov_limit: usize, rma_iov_limit: usize,
    }
    fi_ep_attr { r#type: c_int, _protocol: [u32; 2], max_msg_size: usize }
    fi_domain_attr {
        _domain: Skip<1>, name: *mut c_char, threading: c_int, _control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize,
    }
    fi_fabric_attr { _fabric: Skip<1>, name: *mut c_char, prov_name: *mut c_char }
    fid_nic { fid: fid, _device: Skip<1>, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr }
    fi_bus_attr { bus_type: c_int, attr: fi_pci_attr }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_link_attr { _address: Skip<2>, speed: usize }

    fid { _class: Skip<2>, ops: *const fi_ops }
    fi_ops {
        _size: Skip<1>,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Ptr) -> c_int,
        ops_open: unsafe extern "C" fn(*mut fid, *const c_char, u64, *mut Ptr, Ptr) -> c_int,
    }

    fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    fi_ops_fabric {
        _size: Skip<1>,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Ptr) -> c_int,
        _passive_ep: Skip<1>,
        eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Ptr) -> c_int,
        _wait_open: Skip<1>,
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }

    fid_eq { fid: fid, ops: *const fi_ops_eq }
    fi_ops_eq {
        _read: Skip<2>,
        readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
    }
    fi_eq_attr { size: usize, _rest: Skip<6> }
    fi_eq_err_entry { _source: Skip<3>, err: c_int, prov_errno: c_int, _rest: Skip<6> }

    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fi_ops_domain {
        _size: Skip<1>,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Ptr) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Ptr) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Ptr) -> c_int,
    }

    fid_mr { fid: fid, mem_desc: Ptr, key: u64 }
    fi_ops_mr {
        _others: Skip<3>,
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, _offset: Skip<1>, requested_key: u64,
        _context: Skip<3>, iface: c_int, device: u64, _later: Skip<8>,
    }

    fid_av { fid: fid, ops: *const fi_ops_av }
    fi_ops_av {
        _size: Skip<1>,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Ptr) -> c_int,
    }
    fi_av_attr { r#type: c_int, _rest: Skip<8> }

    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fi_ops_cq {
        _size: Skip<1>,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        _readfrom: Skip<1>,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
        sread: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize, Ptr, c_int) -> isize,
    }
    fi_cq_attr { size: usize, _flags: Skip<1>, format: c_int, wait_obj: c_int, _rest: Skip<4> }
    fi_wait_pollfd { _change_index: Skip<1>, nfds: usize, fd: *mut libc::pollfd }
    fi_cq_msg_entry { op_context: Ptr, _flags: Skip<1>, len: usize }
    fi_cq_err_entry { op_context: Ptr, _flags: Skip<6>, err: c_int, _rest: Skip<8> }

    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, _tagged: Skip<1>, atomic: *const fi_ops_atomic,
    }
    fi_ops_ep {
        _others: Skip<3>,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    fi_ops_cm {
        _others: Skip<2>,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
    }
    fi_ops_msg {
        _size: Skip<1>,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Ptr, u64, Ptr) -> isize,
        _recvv: Skip<4>,
        sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64) -> isize,
    }
    fi_msg {
        msg_iov: *const iovec, desc: *mut Ptr, iov_count: usize, addr: u64, context: Ptr, data: u64,
    }
    fi_ops_rma {
        _read: Skip<3>,
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        _write: Skip<2>,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Ptr, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Ptr, data: u64,
    }
    fi_ops_atomic {
        _write: Skip<5>,
        readwrite: unsafe extern "C" fn(
            *mut fid_ep, *const u8, usize, Ptr, *mut u8, Ptr, u64, u64, u64, c_int, c_int, Ptr,
        ) -> isize,
        _readwritev: Skip<2>,
        compwrite: unsafe extern "C" fn(
            *mut fid_ep, *const u8, usize, Ptr, *const u8, Ptr, *mut u8, Ptr, u64, u64, u64, c_int,
            c_int, Ptr,
        ) -> isize,
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        path::Path,
        process::{Command, Stdio},
    };

    #[test]
    #[ignore = "it needs libfabric's headers"]
    fn agrees_with_the_headers() {
        let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_rma", "fi_atomic"];
        let mut source = String::from_iter(headers.map(|it| format!("#include <rdma/{it}.h>\n")));
        let mut require = |claim: String| source += &format!("_Static_assert({claim}, \"\");\n");
        for (name, field, offset, size) in super::FIELDS.iter().filter(|it| !it.1.starts_with('_'))
        {
            let field = field.trim_start_matches("r#");
            require(format!("offsetof(struct {name}, {field}) == {offset}"));
            require(format!("sizeof ((struct {name} *)0)->{field} == {size}"));
        }
        let this = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fabric/sys.rs");
        for line in std::fs::read_to_string(this).unwrap().lines() {
            if let Some(constant) = line.strip_prefix("pub(crate) const FI_") {
                let (name, value) = constant.split_once(':').unwrap();
                let value = value.split_once("= ").unwrap().1.trim_end_matches(';');
                let value = value.replace("1 <<", "1ULL <<").replace("u64::MAX", "~0ULL");
                require(format!("FI_{name} == ({value})"));
            }
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
