/* The C peer of ../micro: the same measures, under the same names, on rdma-core. */
#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>

#include "rig.h"

static struct rig rig, *r = &rig;

struct lap { double recv, send, poll; };

/* Posts a batch of requests, one at a time. Being inlined, it compiles to just the code for its arguments. */
static inline __attribute__((always_inline)) void post_each(enum ibv_wr_opcode opcode, int flags, int size, int datagram)
{
	for (int i = 0; i < BATCH; i++) {
		struct ibv_sge sge = {(uintptr_t)r->mr->addr, size, r->mr->lkey};
		struct ibv_send_wr *bad, wr = {.wr_id = 1, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED | flags};
		if (datagram)
			wr.wr.ud = (typeof(wr.wr.ud)){r->ah, r->receiver->qp_num, QKEY};
		else if (opcode != IBV_WR_SEND)
			wr.wr.rdma = (typeof(wr.wr.rdma)){sge.addr + LARGE, r->mr->rkey};
		CHECK(!ibv_post_send(r->sender, &wr, &bad));
	}
}

static void sends(void) { r->ah ? post_each(IBV_WR_SEND, 0, SMALL, 1) : post_each(IBV_WR_SEND, 0, SMALL, 0); }
static void inline_sends(void) { r->ah ? post_each(IBV_WR_SEND, IBV_SEND_INLINE, INLINE, 1) : post_each(IBV_WR_SEND, IBV_SEND_INLINE, INLINE, 0); }
static void writes(void) { post_each(IBV_WR_RDMA_WRITE, 0, SMALL, 0); }
static void reads(void) { post_each(IBV_WR_RDMA_READ, 0, SMALL, 0); }

/* fill is NULL for requests that use no receives. */
static struct lap run_laps(void (*fill)(struct rig *), void (*send_batch)(void))
{
	struct lap total = {0};
	for (int lap = 0; lap <= LAPS; lap++) {
		if (lap == 1)
			total = (struct lap){0};
		double start = nanos();
		if (fill)
			fill(r);
		total.recv += nanos() - start;
		for (int n = 0; n < DEPTH / BATCH; n++) {
			start = nanos();
			send_batch();
			total.send += nanos() - start;
			await(r->send_cq, BATCH);
		}
		if (!fill)
			continue;
		start = nanos();
		poll_all(r);
		total.poll += nanos() - start;
	}
	return (struct lap){total.recv / LAPS / DEPTH, total.send / LAPS / DEPTH, total.poll / LAPS / DEPTH};
}

/* Posts a list of each requests count times, four lists at a time, and returns the seconds taken. */
static double stream(enum ibv_wr_opcode opcode, int size, int each, int count)
{
	enum { WINDOW = 4 };
	struct ibv_sge sge = {(uintptr_t)r->mr->addr, size, r->mr->lkey};
	struct ibv_send_wr wr[BATCH], *bad;
	for (int i = 0; i < each; i++)
		wr[i] = (struct ibv_send_wr){.next = &wr[i + 1], .sg_list = &sge, .num_sge = 1, .opcode = opcode, .wr.rdma = {sge.addr + LARGE, r->mr->rkey}};
	wr[each - 1].next = NULL;
	wr[each - 1].send_flags = IBV_SEND_SIGNALED;
	double start = nanos();
	for (int i = 0; i < count; i++) {
		if (i >= WINDOW)
			await(r->send_cq, 1);
		CHECK(!ibv_post_send(r->sender, wr, &bad));
	}
	await(r->send_cq, WINDOW);
	return (nanos() - start) / 1e9;
}

static double qp_cycle(int count)
{
	double start = nanos();
	for (int i = 0; i < count; i++) {
		struct ibv_qp *qp = new_qp(r, r->send_cq, BATCH, BATCH);
		connect_qp(r, qp, qp, 1);
		CHECK(!ibv_destroy_qp(qp));
	}
	return (nanos() - start) / count / 1e3;
}

static double register_memory(int count)
{
	enum { SIZE = 1 << 20, HUGE = 2 << 20 };
	void *buf = aligned_alloc(HUGE, HUGE);
	CHECK(!madvise(buf, HUGE, MADV_HUGEPAGE));
	double start = 0;
	for (int i = -1; i < count; i++) {
		if (i == 0)
			start = nanos();
		struct ibv_mr *mr = ibv_reg_mr(r->pd, buf, SIZE, IBV_ACCESS_LOCAL_WRITE);
		CHECK(mr && !ibv_dereg_mr(mr));
	}
	return (nanos() - start) / count / 1e3;
}

enum { CONNECTIONS = 100 };
static struct rdma_conn_param params = {.responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr config = qp_config(r->send_cq, BATCH, BATCH);
	CHECK(!rdma_create_qp(id, r->pd, &config));
}

static void *serve(void *channel)
{
	for (int established = 0; established < CONNECTIONS;) {
		struct rdma_cm_event *e;
		CHECK(!rdma_get_cm_event(channel, &e));
		if (e->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			add_qp(e->id);
			CHECK(!rdma_accept(e->id, &params));
		} else {
			CHECK(e->event == RDMA_CM_EVENT_ESTABLISHED);
			established++;
		}
		rdma_ack_cm_event(e);
	}
	return NULL;
}

static void expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *e;
	CHECK(!rdma_get_cm_event(channel, &e) && e->event == type);
	rdma_ack_cm_event(e);
}

static double connections(const char *ip)
{
	struct rdma_event_channel *passive = rdma_create_event_channel(), *active = rdma_create_event_channel();
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(ip)};
	struct rdma_cm_id *id;
	pthread_t server;
	CHECK(!rdma_create_id(passive, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (void *)&address) && !rdma_listen(id, 0));
	address.sin_port = rdma_get_src_port(id);
	CHECK(!pthread_create(&server, NULL, serve, passive));
	double start = nanos();
	for (int i = 0; i < CONNECTIONS; i++) {
		CHECK(!rdma_create_id(active, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&address, 2000));
		expect(active, RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(!rdma_resolve_route(id, 2000));
		expect(active, RDMA_CM_EVENT_ROUTE_RESOLVED);
		add_qp(id);
		CHECK(!rdma_connect(id, &params));
		expect(active, RDMA_CM_EVENT_ESTABLISHED);
	}
	pthread_join(server, NULL);
	return (nanos() - start) / 1e6;
}

static double measure(const char *name, const char *operand)
{
#define MEASURE(text, figure) if (!strcmp(name, text)) return figure
	MEASURE("poll-empty", poll_empty(r, 200000));
	MEASURE("poll", run_laps(fill_singly, sends).poll);
	MEASURE("post-recv", run_laps(fill_singly, sends).recv);
	MEASURE("post-recv-batch", run_laps(fill_in_batches, sends).recv);
	MEASURE("post-send", run_laps(fill_singly, sends).send);
	MEASURE("recv-one", run_laps(fill_singly, sends).recv);
	MEASURE("send-one", run_laps(fill_singly, sends).send);
	MEASURE("send-inline", run_laps(fill_singly, inline_sends).send);
	MEASURE("write-one", run_laps(NULL, writes).send);
	MEASURE("read-one", run_laps(NULL, reads).send);
	MEASURE("write", 400.0 * LARGE / 1e6 / stream(IBV_WR_RDMA_WRITE, LARGE, 1, 400));
	MEASURE("read", 400.0 * LARGE / 1e6 / stream(IBV_WR_RDMA_READ, LARGE, 1, 400));
	MEASURE("rate", 500.0 * BATCH / 1e3 / stream(IBV_WR_RDMA_WRITE, SMALL, BATCH, 500));
	MEASURE("qp", qp_cycle(atoi(operand)));
	MEASURE("register", register_memory(atoi(operand)));
	MEASURE("connections", connections(operand));
	fprintf(stderr, "no measure is named %s\n", name);
	exit(2);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2 || argc == 3);
	r->max_inline = strcmp(argv[1], "send-inline") ? 0 : INLINE;
	if (strcmp(argv[1], "connections")) {
		make_rig(r, open_first());
	} else { /* librdmacm's QPs must be on its own context. */
		struct ibv_context **contexts = rdma_get_devices(NULL);
		CHECK(contexts && contexts[0]);
		make_rig(r, contexts[0]);
	}
	printf("figure %f\n", measure(argv[1], argc == 3 ? argv[2] : ""));
	return 0;
}
