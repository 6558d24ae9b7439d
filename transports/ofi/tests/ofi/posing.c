// A libfabric.so.1 over strict.c that poses as the provider POSING_AS, with an adapter for each IPv4
// address outside loopback. It has the habits that the provider's source shows, and aborts on a breach.
//
//   all    An adapter reaches only its own subnet, and all have the same fabric name.
//   verbs  A put completes at once, and lands only when a read follows it. The registration cache must
//          be off. GPU memory must come as a dma-buf, or a descriptor would leak.
//   efa    Nothing signals a completion queue's descriptor. With POSING_HOLDS_PUTS, a put lands only
//          when a read follows its completion, as on a GPU that does not order an adapter's writes.
//   cxi    It asks for no descriptors, and uses them only in its hybrid mode.
//
// POSING_BACKWARDS numbers the adapters in reverse. POSING_REFUSES_DMA_BUFS stands for an old kernel.
#include "double.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/queue.h>
#include <sys/stat.h>

enum { MAX_ADAPTERS = 4, MAX_VECTOR = 4, PAGE = 4096 };
// These are newer than Debian's headers. A dma-buf takes the place of `mr_iov`.
static const uint64_t DMA_BUF = 1ULL << 40;
struct dma_buf { int fd; uint64_t offset; size_t len; void *base_addr; };
static const double SLOW_BYTES_PER_SECOND = 4e6;

// The tests set these, with a bit for each adapter: its operations fail, they fail but that is not
// reported yet, it never connects, it is slow.
atomic_uint posing_down, posing_stuck, posing_silent, posing_slow;
// The tests read these: the bytes that each adapter has taken, the registrations, those of dma-bufs,
// and the gets into GPU memory since the driver was last asked to flush.
atomic_uint posing_bytes[MAX_ADAPTERS], posing_registered, posing_dma_bufs, posing_unflushed;

static bool is(const char *provider) { return !strcmp(getenv("POSING_AS"), provider); }
static const char *provider_name(void) { return is("verbs") ? "verbs;ofi_rxm" : getenv("POSING_AS"); }

static struct adapter { char subnet, *interface; double busy_until; } adapters[MAX_ADAPTERS];
static int adapter_of(const struct fi_info *info) { return strrchr(info->domain_attr->name, '_')[1] - '0'; }
static char subnet_of(const void *address) { return *(char *)&((struct sockaddr_in *)address)->sin_addr; }

// A put that has not landed, or a completion that is made up.
struct entry {
    TAILQ_ENTRY(entry) link;
    struct fi_msg_rma msg;
    struct iovec local[MAX_VECTOR];
    struct fi_rma_iov remote[MAX_VECTOR];
    void *descriptors[MAX_VECTOR];
    uint64_t number;
    double due;
    int error;
};

struct endpoint {
    LIST_ENTRY(endpoint) link;
    struct fid *ep, *cq;
    int adapter;
    TAILQ_HEAD(, entry) held, completions;
    uint64_t posted, reported;
};

// Only this list is shared: each endpoint is used under its worker's lock.
static LIST_HEAD(, endpoint) endpoints;
static pthread_mutex_t endpoints_lock = PTHREAD_MUTEX_INITIALIZER;

static struct endpoint *state(struct fid *ep_or_cq) {
    struct endpoint *it;
    pthread_mutex_lock(&endpoints_lock);
    LIST_FOREACH(it, &endpoints, link) if (it->ep == ep_or_cq || it->cq == ep_or_cq) break;
    pthread_mutex_unlock(&endpoints_lock);
    return it;
}

static size_t bytes_of(const struct fi_msg_rma *msg) {
    size_t total = 0;
    for (size_t n = 0; n < msg->iov_count; n++) total += msg->msg_iov[n].iov_len;
    return total;
}

static ssize_t complete(struct endpoint *it, const struct fi_msg_rma *msg, int error) {
    struct entry *entry = calloc(1, sizeof *entry);
    entry->msg.context = msg->context, entry->error = error, entry->number = ++it->posted;
    if (posing_slow >> it->adapter & 1) {
        double *until = &adapters[it->adapter].busy_until, now = seconds();
        entry->due = *until = (*until > now ? *until : now) + bytes_of(msg) / SLOW_BYTES_PER_SECOND;
    }
    TAILQ_INSERT_TAIL(&it->completions, entry, link);
    return 0;
}

static void forget_held(struct endpoint *it) {
    for (struct entry *entry; (entry = TAILQ_FIRST(&it->held)); free(entry)) TAILQ_REMOVE(&it->held, entry, link);
}

// The context of the puts that have been reported already.
static struct fi_context2 swallowed;

static ssize_t put(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags) {
    struct endpoint *it = state(&ep->fid);
    if ((posing_down | posing_stuck) >> it->adapter & 1) return forget_held(it), complete(it, msg, FI_EIO);
    if (!is("verbs") && !getenv("POSING_HOLDS_PUTS")) return original.rma.writemsg(ep, msg, flags);
    struct entry *entry = calloc(1, sizeof *entry);
    entry->msg = *msg, entry->msg.context = &swallowed, entry->number = it->posted + 1;
    entry->msg.msg_iov = memcpy(entry->local, msg->msg_iov, msg->iov_count * sizeof *msg->msg_iov);
    entry->msg.desc = memcpy(entry->descriptors, msg->desc, msg->iov_count * sizeof *msg->desc);
    entry->msg.rma_iov = memcpy(entry->remote, msg->rma_iov, msg->rma_iov_count * sizeof *msg->rma_iov);
    TAILQ_INSERT_TAIL(&it->held, entry, link);
    posing_bytes[it->adapter] += bytes_of(msg);
    return complete(it, msg, 0);
}

static bool is_on_gpu(void *address) {
    enum { MEMORY_TYPE = 2, DEVICE = 2 };
    if (!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) return false;
    int (*get)(unsigned *, int, void *) = of_cuda("cuPointerGetAttribute");
    unsigned type = 0;
    return !get(&type, MEMORY_TYPE, address) && type == DEVICE;
}

static ssize_t get(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags) {
    struct endpoint *it = state(&ep->fid);
    if (posing_silent >> it->adapter & 1) return -FI_EAGAIN;
    if ((posing_down | posing_stuck) >> it->adapter & 1) return forget_held(it), complete(it, msg, FI_EIO);
    ssize_t status;
    for (struct entry *entry = TAILQ_FIRST(&it->held), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (entry->msg.addr != msg->addr || (!is("verbs") && entry->number > it->reported)) continue;
        if ((status = original.rma.writemsg(ep, &entry->msg, FI_COMPLETION | FI_DELIVERY_COMPLETE))) return status;
        TAILQ_REMOVE(&it->held, entry, link);
        free(entry);
    }
    if ((status = original.rma.readmsg(ep, msg, flags))) return status;
    posing_bytes[it->adapter] += bytes_of(msg);
    posing_unflushed += is_on_gpu(msg->msg_iov->iov_base);
    return 0;
}

static ssize_t read_completions(struct fid_cq *cq, void *buffer, size_t count) {
    struct fi_cq_msg_entry *entries = buffer;
    struct endpoint *it = state(&cq->fid);
    struct entry *entry;
    ssize_t kept = 0;
    if (posing_stuck >> it->adapter & 1) return -FI_EAGAIN;
    while (kept < count && (entry = TAILQ_FIRST(&it->completions)) && entry->due <= seconds()) {
        if (entry->error) return kept ? kept : -FI_EAVAIL;
        entries[kept++] = (struct fi_cq_msg_entry){entry->msg.context};
        it->reported = entry->number;
        TAILQ_REMOVE(&it->completions, entry, link);
        free(entry);
    }
    if (kept) return kept;
    ssize_t found = original.cq.read(cq, entries, count);
    for (ssize_t n = 0; n < found; n++) if (entries[n].op_context != &swallowed) entries[kept++] = entries[n];
    return found < 0 ? found : kept ? kept : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *error, uint64_t flags) {
    struct endpoint *it = state(&cq->fid);
    struct entry *entry = TAILQ_FIRST(&it->completions);
    if (!entry || !entry->error) return original.cq.readerr(cq, error, flags);
    error->op_context = entry->msg.context, error->err = entry->error;
    TAILQ_REMOVE(&it->completions, entry, link);
    return free(entry), 1;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
    struct endpoint *it = state(*fids);
    if (posing_stuck >> it->adapter & 1) return 0;
    return TAILQ_EMPTY(&it->completions) ? original.fabric.trywait(fabric, fids, count) : -FI_EAGAIN;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
    int status = original.ep.bind(fid, other, flags);
    if (other->fclass == FI_CLASS_CQ) {
        state(fid)->cq = other;
        PATCH(((struct fid_cq *)other)->ops, cq, (ours.cq.read = read_completions, ours.cq.readerr = read_error));
    }
    return status;
}

static int close_endpoint(struct fid *fid) {
    struct endpoint *it = state(fid);
    pthread_mutex_lock(&endpoints_lock);
    LIST_REMOVE(it, link);
    pthread_mutex_unlock(&endpoints_lock);
    forget_held(it);
    TAILQ_CONCAT(&it->held, &it->completions, link);
    forget_held(it);
    free(it);
    return original.ep.close(fid);
}

static struct fi_info *unchanged(const struct fi_info *posed) {
    struct fi_info *info = fi_dupinfo(posed);
    free(info->fabric_attr->prov_name), info->fabric_attr->prov_name = strdup("tcp");
    free(info->domain_attr->name), info->domain_attr->name = strdup(adapters[adapter_of(posed)].interface);
    return info;
}

static atomic_bool is_hybrid;

static int open_endpoint(struct fid_domain *domain, struct fi_info *posed, struct fid_ep **ep, void *context) {
    assert(is_hybrid == is("cxi"));
    struct fi_info *info = unchanged(posed);
    int status = original.domain.endpoint(domain, info, ep, context);
    fi_freeinfo(info);
    if (status) return status;
    struct endpoint *it = calloc(1, sizeof *it);
    it->ep = &(*ep)->fid, it->adapter = adapter_of(posed);
    TAILQ_INIT(&it->held);
    TAILQ_INIT(&it->completions);
    pthread_mutex_lock(&endpoints_lock);
    LIST_INSERT_HEAD(&endpoints, it, link);
    pthread_mutex_unlock(&endpoints_lock);
    PATCH((*ep)->fid.ops, ep, (ours.ep.close = close_endpoint, ours.ep.bind = bind_endpoint));
    PATCH((*ep)->rma, rma, (ours.rma.readmsg = get, ours.rma.writemsg = put));
    return 0;
}

static int insert_address(struct fid_av *av, const void *address, size_t count, fi_addr_t *out, uint64_t flags, void *context) {
    assert(subnet_of(address) == ((struct adapter *)av->fid.context)->subnet);
    return original.av.insert(av, address, count, out, flags, context);
}

static int open_table(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context) {
    int status = original.domain.av_open(domain, attr, av, context);
    if (status) return status;
    (*av)->fid.context = domain->fid.context;
    PATCH((*av)->ops, av, ours.av.insert = insert_address);
    return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    assert(!is("efa") || attr->wait_obj == FI_WAIT_NONE);
    return original.domain.cq_open(domain, attr, cq, context);
}

static void on_flush(void) { posing_unflushed = 0; }

static int register_region(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    posing_registered++;
    if (attr->iface == FI_HMEM_CUDA) ((void (*)(void (*)(void)))of_cuda("simCudaOnRdmaFlush"))(on_flush);
    if (!(flags & DMA_BUF)) {
        assert(attr->iface != FI_HMEM_CUDA || !is("verbs") || getenv("POSING_REFUSES_DMA_BUFS"));
        return original.mr.regattr(domain, attr, flags, out);
    }
    if (getenv("POSING_REFUSES_DMA_BUFS")) return -FI_ENOSYS;
    const struct dma_buf *buf = (const void *)attr->mr_iov;
    struct stat file;
    assert(!fstat(buf->fd, &file) && buf->offset + buf->len <= file.st_size && (uintptr_t)buf->base_addr % PAGE == 0);
    struct fi_mr_attr plain = *attr;
    plain.mr_iov = &(struct iovec){(char *)buf->base_addr + buf->offset, buf->len};
    posing_dma_bufs++;
    return original.mr.regattr(domain, &plain, 0, out);
}

static int enable_hybrid(struct fid *domain, bool enable) {
    is_hybrid = enable;
    return 0;
}

static int open_extension(struct fid *domain, const char *name, uint64_t flags, void **calls, void *context) {
    static void *of_cxi[] = {NULL, NULL, enable_hybrid};
    assert(is("cxi") && !strcmp(name, "dom_ops_v3"));
    return *calls = of_cxi, 0;
}

static bool has_started, has_cache;

// libfabric reads its settings in the first call that needs them.
static void start(void) {
    const char *count = getenv("FI_MR_CACHE_MAX_COUNT");
    if (!has_started) has_started = true, has_cache = !count || strcmp(count, "0");
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *posed, struct fid_domain **domain, void *context) {
    assert(!has_cache || is("efa"));
    struct fi_info *info = unchanged(posed);
    int status = original.fabric.domain(fabric, info, domain, context);
    fi_freeinfo(info);
    if (status) return status;
    (*domain)->fid.context = &adapters[adapter_of(posed)];
    PATCH((*domain)->ops, domain, (ours.domain.endpoint = open_endpoint, ours.domain.av_open = open_table, ours.domain.cq_open = open_queue));
    PATCH((*domain)->mr, mr, ours.mr.regattr = register_region);
    PATCH((*domain)->fid.ops, domain_fid, ours.domain_fid.ops_open = open_extension);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *posed, struct fid_fabric **fabric, void *context) {
    struct fi_fabric_attr attr = *posed;
    attr.prov_name = "tcp";
    int status = real(fi_fabric)(&attr, fabric, context);
    if (!status) PATCH((*fabric)->ops, fabric, (ours.fabric.domain = open_domain, ours.fabric.trywait = try_wait));
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    start();
    const char *wanted = hints->fabric_attr->prov_name;
    if (wanted && strncmp(provider_name(), wanted, strlen(wanted))) return -FI_ENODATA;
    struct fi_info *plain = fi_dupinfo(hints), *offers, *found[MAX_ADAPTERS];
    free(plain->fabric_attr->prov_name), plain->fabric_attr->prov_name = strdup("tcp");
    int status = real(fi_getinfo)(version, node, service, flags, plain, &offers), count = 0;
    fi_freeinfo(plain);
    if (status) return status;
    for (struct fi_info *it = offers; it; it = it->next) {
        bool is_new = it->addr_format == FI_SOCKADDR_IN && subnet_of(it->src_addr) != 127 &&
                      !strcmp(it->fabric_attr->prov_name, "tcp");
        for (int n = 0; is_new && n < count; n++) is_new = subnet_of(found[n]->src_addr) != subnet_of(it->src_addr);
        if (is_new) found[count++] = it;
    }
    *list = NULL;
    for (int n = count - 1; n >= 0; n--) {
        struct fi_info *info = fi_dupinfo(found[getenv("POSING_BACKWARDS") ? count - 1 - n : n]);
        adapters[n].subnet = subnet_of(info->src_addr), adapters[n].interface = info->domain_attr->name;
        assert(asprintf(&info->domain_attr->name, "mlx5_%d", n) > 0);
        free(info->fabric_attr->prov_name), info->fabric_attr->prov_name = strdup(provider_name());
        free(info->fabric_attr->name), info->fabric_attr->name = strdup("IB-0xfe80000000000000");
        if (is("cxi")) info->domain_attr->mr_mode &= ~FI_MR_LOCAL;
        info->next = *list, *list = info;
    }
    fi_freeinfo(offers);
    return count ? 0 : -FI_ENODATA;
}

int fi_getparams(struct fi_param **params, int *count) { return start(), real(fi_getparams)(params, count); }
