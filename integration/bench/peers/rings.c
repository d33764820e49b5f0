/*
 * Times libibverbs' Soft-RoCE rings on this machine's own processor, with no RDMA in the kernel.
 * It overrides the libc calls by which libibverbs reaches a device, and moves the kernel's ring
 * indices itself. uverbs/ring_bench_test.go does the same for goverbs.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "rig.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <rdma/rdma_user_rxe.h>

#define NODE "/dev/infiniband/uverbs0"

static int node = -1;
static struct ib_uverbs_ioctl_hdr *command;
static struct rxe_queue_buf *cq_ring, *recv_ring;

int socket(int domain, int type, int protocol) { return errno = EPROTONOSUPPORT, -1; }

static int as_node(struct stat *st)
{
	*st = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(231, 192)};
	return 0;
}
int stat(const char *path, struct stat *st) { return strcmp(path, NODE) ? fstatat(AT_FDCWD, path, st, 0) : as_node(st); }
int fstat(int fd, struct stat *st) { return fd != node ? fstatat(fd, "", st, AT_EMPTY_PATH) : as_node(st); }
/* A library that was built against an older glibc, as conda-forge's is, calls these in their place. */
int __xstat(int version, const char *path, struct stat *st) { return stat(path, st); }
int __fxstat(int version, int fd, struct stat *st) { return fstat(fd, st); }

int open(const char *path, int flags, ...)
{
	if (strcmp(path, NODE))
		return openat(AT_FDCWD, path, flags, 0600);
	node = memfd_create("uverbs", MFD_CLOEXEC);
	return ftruncate(node, 1 << 30) ? -1 : node;
}

static struct ib_uverbs_attr *attr(int id)
{
	static struct ib_uverbs_attr absent;
	for (int i = 0; i < command->num_attrs; i++)
		if (command->attrs[i].attr_id == id)
			return &command->attrs[i];
	return &absent;
}

static void reply(int id, const void *data, size_t size)
{
	struct ib_uverbs_attr *a = attr(id);
	if (a->len == 0)
		return;
	memset((void *)a->data, 0, a->len);
	memcpy((void *)a->data, data, size < a->len ? size : a->len);
	a->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}
#define REPLY(id, type, ...) reply(id, &(type){__VA_ARGS__}, sizeof(type))

/* Makes a ring of the size that the kernel would for DEPTH entries. */
static struct mminfo new_ring(int log2_slot, struct rxe_queue_buf **ring)
{
	static off_t next = 1 << 20;
	struct mminfo info = {.offset = next, .size = sizeof **ring + (2 * DEPTH << log2_slot)};
	next += 1 << 20;
	*ring = mmap(NULL, info.size, PROT_READ | PROT_WRITE, MAP_SHARED, node, info.offset);
	(*ring)->log2_elem_size = log2_slot;
	(*ring)->index_mask = 2 * DEPTH - 1;
	return info;
}

static int run_method(void)
{
	struct rxe_queue_buf *send_ring;
	switch (command->object_id) {
	case UVERBS_OBJECT_DEVICE:
		if (command->method_id == UVERBS_METHOD_GET_CONTEXT) {
			REPLY(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32_t, 1);
			REPLY(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64_t, 1);
			return 0;
		}
		if (attr(UVERBS_ATTR_WRITE_CMD)->data == IB_USER_VERBS_CMD_QUERY_DEVICE && !attr(UVERBS_ATTR_CORE_OUT)->len)
			return ENOSPC; /* the library's test for ioctls */
		REPLY(UVERBS_ATTR_CORE_OUT, uint32_t, 0);
		return 0;
	case UVERBS_OBJECT_ASYNC_EVENT:
		attr(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data = eventfd(0, EFD_CLOEXEC);
		return 0;
	case UVERBS_OBJECT_CQ:
		REPLY(UVERBS_ATTR_CREATE_CQ_RESP_CQE, uint32_t, DEPTH);
		REPLY(UVERBS_ATTR_UHW_OUT, struct rxe_create_cq_resp, new_ring(7, &cq_ring));
		return 0;
	case UVERBS_OBJECT_QP:
		REPLY(UVERBS_ATTR_CREATE_QP_RESP_CAP, struct ib_uverbs_qp_cap, DEPTH, DEPTH, 1, 1, 0);
		REPLY(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, uint32_t, 17);
		REPLY(UVERBS_ATTR_UHW_OUT, struct rxe_create_qp_resp, new_ring(6, &recv_ring), new_ring(8, &send_ring));
		return 0;
	}
	return EPROTONOSUPPORT;
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list args;
	va_start(args, request);
	void *arg = va_arg(args, void *);
	va_end(args);
	if (fd != node)
		return syscall(SYS_ioctl, fd, request, arg);
	command = arg;
	return (errno = run_method()) ? -1 : 0;
}

static void take_recvs(void) { recv_ring->consumer_index = recv_ring->producer_index; }
static void post_singly(struct rig *r) { fill_singly(r), take_recvs(); }
static void post_batches(struct rig *r) { fill_in_batches(r), take_recvs(); }

static void complete_and_poll(struct rig *r)
{
	cq_ring->producer_index = (cq_ring->producer_index + DEPTH) & cq_ring->index_mask;
	poll_all(r);
}

static double each(void (*lap)(struct rig *), struct rig *r)
{
	enum { COUNT = 10000 };
	double start = nanos();
	for (int i = 0; i < COUNT; i++)
		lap(r);
	return (nanos() - start) / COUNT / DEPTH;
}

/* The working directory must hold sysfs/, in which a device is named rxe0. */
int main(int argc, char **argv)
{
	CHECK(argc == 2 && !setenv("SYSFS_PATH", "sysfs", 1));
	struct rig r = {.ctx = open_first(), .mr = &(struct ibv_mr){0}};
	CHECK((r.pd = ibv_alloc_pd(r.ctx)) && (r.recv_cq = ibv_create_cq(r.ctx, DEPTH, NULL, NULL, 0)));
	r.receiver = new_qp(&r, r.recv_cq, DEPTH, DEPTH);
	double figure = !strcmp(argv[1], "poll-empty") ? poll_empty(&r, 10000 * DEPTH)
		      : !strcmp(argv[1], "poll") ? each(complete_and_poll, &r)
		      : !strcmp(argv[1], "post-recv") ? each(post_singly, &r)
		      : !strcmp(argv[1], "post-recv-batch") ? each(post_batches, &r) : -1;
	CHECK(figure >= 0);
	printf("figure %f\n", figure);
	return 0;
}
