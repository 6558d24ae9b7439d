// A libfabric.so.1 that makes the real one's tcp provider as demanding as any hardware, and aborts
// on a breach. It asks for every registration mode and for contexts, has short queues and vectors,
// often says to try again, and takes the simulated driver's GPU memory as an adapter would.
//
// With STRICT_FAULTS set, a put or a short message that ends in one of these words causes a fault:
//
//   get lost   the message vanishes
//   wrongkey   the put fails, and its endpoint is disabled
//   cq fails   the endpoint's completion queue fails from then on
//   eq error   an event queue has an error
//
// Compile it with -DREAL="the real library's path".
#include "double.h"

#include <sys/mman.h>

#define MODES \
    (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM)
enum { MAX_LEN = 96 << 10, MAX_VECTOR = 3, QUEUE = 64, INJECT = 64, PAGE = 4096, SERIAL_BITS = 16 };
enum { CUDA_API_PERMITTED = 10 };  // It is newer than Debian's headers.

struct region {
    struct fid_mr mr;
    struct fid_mr *inner;
    struct fid *endpoint;
    char *start, *alias;  // The CPU reaches GPU memory only through a second mapping.
    size_t len;
    uint64_t access;
};

// The tests read these: how many registrations have been made, and how many closed.
atomic_uint strict_registered, strict_closed;
// While a test has set this, no endpoint can be enabled.
atomic_uint strict_exhausted;

static int is_busy(void) {
    static atomic_uint calls;
    return ++calls % 7 == 0;
}

// An endpoint's context. That of a completion queue is set when the queue has failed.
struct endpoint {
    atomic_int regions;
    struct fid *cq, *eq;
    bool calls_cuda, is_disabled;
    double last_inject;
};
static struct endpoint *state(struct fid *endpoint) { return endpoint->context; }
static atomic_bool has_eq_error;

static bool ends_in(struct iovec bytes, const char *word) {
    return getenv("STRICT_FAULTS") && bytes.iov_len >= 8 &&
           !memcmp((char *)bytes.iov_base + bytes.iov_len - 8, word, 8);
}

static void cause_faults(struct fid_ep *ep, struct iovec bytes) {
    if (ends_in(bytes, "cq fails")) state(&ep->fid)->cq->context = ep;
    if (ends_in(bytes, "wrongkey")) state(&ep->fid)->is_disabled = true;
    if (ends_in(bytes, "eq error")) has_eq_error = true;
}

static ssize_t read_completions(struct fid_cq *cq, void *entries, size_t count) {
    return cq->fid.context ? -FI_EIO : original.cq.read(cq, entries, count);
}

static ssize_t read_eq_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    if (!atomic_exchange(&has_eq_error, false)) return original.eq.readerr(eq, entry, flags);
    *entry = (struct fi_eq_err_entry){.err = FI_EHOSTUNREACH, .prov_errno = 4242};
    return sizeof *entry;
}

static void *checked(struct fid_ep *ep, const void *at, size_t len, void *desc, uint64_t access) {
    struct region *region = desc;
    assert(region && region->endpoint == &ep->fid && region->access & access);
    assert(region->start <= (char *)at && (char *)at + len <= region->start + region->len);
    return region->alias + ((char *)at - region->start);
}

static void *used(void *context) { return memset(context, 0xcc, sizeof(struct fi_context2)); }

static ssize_t receive(struct fid_ep *ep, void *at, size_t len, void *desc, fi_addr_t from, void *context) {
    return original.msg.recv(ep, checked(ep, at, len, desc, FI_RECV), len, NULL, from, used(context));
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *msg, uint64_t flags) {
    assert(msg->iov_count == 1 && msg->msg_iov->iov_len <= MAX_LEN && used(msg->context));
    checked(ep, msg->msg_iov->iov_base, msg->msg_iov->iov_len, msg->desc[0], FI_SEND);
    struct fi_msg plain = *msg;
    plain.desc = NULL;
    return is_busy() ? -FI_EAGAIN : original.msg.sendmsg(ep, &plain, flags);
}

static ssize_t inject(struct fid_ep *ep, const void *at, size_t len, fi_addr_t to) {
    assert(len <= INJECT);
    // After a pause it is as if the connection had to be made again.
    double pause = seconds() - state(&ep->fid)->last_inject;
    state(&ep->fid)->last_inject += pause;
    if (pause > 0.5 || is_busy()) return -FI_EAGAIN;
    struct iovec bytes = {(void *)at, len};
    ssize_t status = ends_in(bytes, "get lost") ? 0 : original.msg.inject(ep, at, len, to);
    if (!status) cause_faults(ep, bytes);
    return status;
}

// The real provider takes offsets, so a key also holds its region's address.
static ssize_t transfer(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags, uint64_t access) {
    assert(msg->iov_count <= MAX_VECTOR && msg->rma_iov_count <= MAX_VECTOR && used(msg->context));
    struct iovec local[MAX_VECTOR];
    struct fi_rma_iov remote[MAX_VECTOR];
    size_t total = 0;
    for (size_t n = 0; n < msg->iov_count; n++) {
        size_t len = local[n].iov_len = msg->msg_iov[n].iov_len;
        local[n].iov_base = checked(ep, msg->msg_iov[n].iov_base, len, msg->desc[n], access);
        total += len;
    }
    for (size_t n = 0; n < msg->rma_iov_count; n++) {
        remote[n] = msg->rma_iov[n];
        assert(remote[n].addr >= remote[n].key >> SERIAL_BITS);
        remote[n].addr -= remote[n].key >> SERIAL_BITS;
    }
    assert(total <= MAX_LEN);
    struct fi_msg_rma plain = *msg;
    plain.msg_iov = local, plain.rma_iov = remote, plain.desc = NULL;
    if (is_busy()) return -FI_EAGAIN;
    if (state(&ep->fid)->is_disabled) return -FI_EOPBADSTATE;
    if (access == FI_READ) return original.rma.readmsg(ep, &plain, flags);
    remote->key += ends_in(*local, "wrongkey") << 8;
    ssize_t status = original.rma.writemsg(ep, &plain, flags);
    if (!status) cause_faults(ep, *local);
    return status;
}

static ssize_t get(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags) {
    return transfer(ep, msg, flags, FI_READ);
}

static ssize_t put(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags) {
    assert(flags & FI_DELIVERY_COMPLETE);
    return transfer(ep, msg, flags, FI_WRITE);
}

static int close_endpoint(struct fid *fid) {
    assert(!state(fid)->regions);
    free(state(fid));
    return original.ep.close(fid);
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
    if (other->fclass == FI_CLASS_CQ) {
        state(fid)->cq = other;
        PATCH(((struct fid_cq *)other)->ops, cq, ours.cq.read = read_completions);
    } else if (other->fclass == FI_CLASS_EQ) {
        state(fid)->eq = other;
        PATCH(((struct fid_eq *)other)->ops, eq, ours.eq.readerr = read_eq_error);
    }
    return original.ep.bind(fid, other, flags);
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t len) {
    assert(level == FI_OPT_ENDPOINT && name == CUDA_API_PERMITTED && len == sizeof(bool));
    state(fid)->calls_cuda = *(bool *)value;
    return 0;
}

static int enable_endpoint(struct fid *fid, int command, void *argument) {
    assert(command == FI_ENABLE && state(fid)->eq && !state(fid)->calls_cuda);
    if (strict_exhausted) return -FI_EMFILE;
    return original.ep.control(fid, command, argument);
}

static bool has_cuda_context(void) {
    int (*get)(void **) = of_cuda("cuCtxGetCurrent");
    void *context = NULL;
    return !get(&context) && context;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    assert(!flags && endpoint->fclass == FI_CLASS_EP && !((struct region *)fid)->endpoint);
    state(((struct region *)fid)->endpoint = endpoint)->regions++;
    return 0;
}

// Its key and descriptor exist only from here on.
static int enable_region(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    assert(command == FI_ENABLE && !argument && region->endpoint);
    region->mr.key = region->inner->key, region->mr.mem_desc = region;
    return 0;
}

static int close_region(struct fid *fid) {
    struct region *region = (struct region *)fid;
    if (region->endpoint) state(region->endpoint)->regions--;
    size_t skew = (uintptr_t)region->start % PAGE;
    int status = fi_close(&region->inner->fid);
    if (region->alias != region->start) munmap(region->alias - skew, region->len + skew);
    free(memset(region, 0, sizeof *region));
    strict_closed++;
    return status;
}

static int register_region(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    static struct fi_ops ops = {sizeof ops, close_region, bind_region, enable_region};
    static atomic_uint serial;
    assert(attr->iov_count == 1 && !attr->offset);
    if (is_busy()) return -FI_ENOKEY;  // As if the key were taken.
    struct region *region = calloc(1, sizeof *region);
    region->start = region->alias = attr->mr_iov->iov_base, region->len = attr->mr_iov->iov_len;
    if (attr->iface == FI_HMEM_CUDA) {
        assert(has_cuda_context());
        if (getenv("STRICT_REFUSES_GPU")) return free(region), -FI_EFAULT;
        size_t skew = (uintptr_t)region->start % PAGE;
        char *pages = mremap(region->start - skew, 0, region->len + skew, MREMAP_MAYMOVE);
        assert(pages != MAP_FAILED && !mprotect(pages, region->len + skew, PROT_READ | PROT_WRITE));
        region->alias = pages + skew;
    }
    region->access = attr->access, region->mr.fid.ops = &ops, region->mr.key = FI_KEY_NOTAVAIL;
    struct fi_mr_attr plain = {.mr_iov = &(struct iovec){region->alias, region->len}, 1, attr->access};
    plain.requested_key = (uint64_t)region->start << SERIAL_BITS | ++serial % (1 << SERIAL_BITS);
    *out = &region->mr, strict_registered++;
    return original.mr.regattr(domain, &plain, flags, &region->inner);
}

static struct fi_info *unchanged(struct fi_info *info) {
    info = fi_dupinfo(info);
    info->caps &= ~FI_HMEM, info->domain_attr->mr_mode = 0;
    return info;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    bool takes_gpu_memory = info->caps & FI_HMEM;
    int status = original.domain.endpoint(domain, info = unchanged(info), ep, context);
    fi_freeinfo(info);
    if (status) return status;
    (*ep)->fid.context = calloc(1, sizeof(struct endpoint));
    state(&(*ep)->fid)->calls_cuda = takes_gpu_memory;
    PATCH((*ep)->fid.ops, ep, (ours.ep.close = close_endpoint, ours.ep.bind = bind_endpoint, ours.ep.control = enable_endpoint));
    PATCH((*ep)->ops, options, ours.options.setopt = set_option);
    PATCH((*ep)->rma, rma, (ours.rma.readmsg = get, ours.rma.writemsg = put));
    PATCH((*ep)->msg, msg, (ours.msg.recv = receive, ours.msg.sendmsg = send_message, ours.msg.inject = inject));
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    int status = original.fabric.domain(fabric, info = unchanged(info), domain, context);
    fi_freeinfo(info);
    if (status) return status;
    PATCH((*domain)->ops, domain, ours.domain.endpoint = open_endpoint);
    PATCH((*domain)->mr, mr, ours.mr.regattr = register_region);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int status = real(fi_fabric)(attr, fabric, context);
    if (!status) PATCH((*fabric)->ops, fabric, ours.fabric.domain = open_domain);
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    assert((hints->domain_attr->mr_mode & MODES) == MODES && hints->mode & FI_CONTEXT2);
    if (hints->caps & FI_ATOMIC) return -FI_ENODATA;
    struct fi_info *plain = unchanged((struct fi_info *)hints);
    int status = real(fi_getinfo)(version, node, service, flags, plain, list);
    fi_freeinfo(plain);
    for (struct fi_info *info = status ? NULL : *list; info; info = info->next) {
        info->caps |= hints->caps & FI_HMEM, info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode = MODES, info->ep_attr->max_msg_size = MAX_LEN;
        info->tx_attr->size = QUEUE, info->tx_attr->inject_size = INJECT;
        info->tx_attr->iov_limit = info->tx_attr->rma_iov_limit = MAX_VECTOR;
    }
    return status;
}

int fi_getparams(struct fi_param **params, int *count) { return real(fi_getparams)(params, count); }
