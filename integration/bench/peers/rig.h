/* A sender connected to a receiver through libibverbs, as in micro/main.go. It expects the test guest. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(x) do { if (!(x)) { perror(#x); exit(1); } } while (0)

enum { DEPTH = 1024, BATCH = 16, SMALL = 64, LARGE = 64 << 10, ROOM = 40 + SMALL, INLINE = 32, LAPS = 2, QKEY = 1 };

struct rig {
	struct ibv_context *ctx;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *sender, *receiver;
	struct ibv_ah_attr path;
	int max_inline; /* of the QPs that make_rig makes */
	struct ibv_ah *ah; /* on EFA, where the QPs are UD */
};

static inline double nanos(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e9 + t.tv_nsec;
}

static inline struct ibv_qp_init_attr qp_config(struct ibv_cq *cq, int sends, int recvs)
{
	return (struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {sends, recvs, 1, 1, 0}};
}

static inline struct ibv_qp *new_qp(struct rig *r, struct ibv_cq *cq, int sends, int recvs)
{
	struct ibv_qp_init_attr config = qp_config(cq, sends, recvs);
	config.cap.max_inline_data = r->max_inline;
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ};
	struct ibv_qp *qp;
	CHECK(qp = ibv_create_qp(r->pd, &config));
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static inline void connect_qp(struct rig *r, struct ibv_qp *qp, struct ibv_qp *peer, int reads)
{
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .dest_qp_num = peer->qp_num, .min_rnr_timer = 12,
		.max_dest_rd_atomic = reads, .max_rd_atomic = reads, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = r->path,
	};
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			     IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline struct ibv_qp *new_datagram_qp(struct rig *r, struct ibv_cq *cq, int sends, int recvs)
{
	struct ibv_qp_init_attr config = qp_config(cq, sends, recvs);
	config.cap.max_inline_data = r->max_inline;
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
	struct ibv_qp *qp;
	config.qp_type = IBV_QPT_UD;
	CHECK(qp = ibv_create_qp(r->pd, &config));
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	a.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE));
	a.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static inline struct ibv_context *open_first(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *ctx;
	CHECK(devices && devices[0] && (ctx = ibv_open_device(devices[0])));
	return ctx;
}

static inline void make_rig(struct rig *r, struct ibv_context *ctx)
{
	int access = IBV_ACCESS_LOCAL_WRITE;
	struct ibv_port_attr port;
	r->ctx = ctx;
	CHECK(!ibv_query_port(ctx, 1, &port));
	r->path = (struct ibv_ah_attr){
		.dlid = port.lid, .is_global = port.link_layer != IBV_LINK_LAYER_INFINIBAND, .port_num = 1,
		.grh = {.sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET, .hop_limit = 64},
	};
	CHECK(!ibv_query_gid(ctx, 1, r->path.grh.sgid_index, &r->path.grh.dgid));
	if (port.link_layer != IBV_LINK_LAYER_UNSPECIFIED)
		access |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	CHECK(r->pd = ibv_alloc_pd(ctx));
	CHECK(r->mr = ibv_reg_mr(r->pd, aligned_alloc(4096, 2 * LARGE), 2 * LARGE, access));
	CHECK(r->send_cq = ibv_create_cq(ctx, DEPTH, NULL, ibv_create_comp_channel(ctx), 0));
	CHECK(r->recv_cq = ibv_create_cq(ctx, DEPTH, NULL, ibv_create_comp_channel(ctx), 0));
	if (port.link_layer == IBV_LINK_LAYER_UNSPECIFIED) {
		r->sender = new_datagram_qp(r, r->send_cq, 64, 64);
		r->receiver = new_datagram_qp(r, r->recv_cq, 64, DEPTH);
		CHECK(r->ah = ibv_create_ah(r->pd, &r->path));
		return;
	}
	r->sender = new_qp(r, r->send_cq, DEPTH, 64);
	r->receiver = new_qp(r, r->recv_cq, 64, DEPTH);
	connect_qp(r, r->sender, r->receiver, BATCH);
	connect_qp(r, r->receiver, r->sender, BATCH);
}

/* Takes count successful completions, arming the CQ only when it is empty and not armed already. */
static inline void await(struct ibv_cq *cq, int count)
{
	static int armed;
	struct ibv_wc wc[BATCH];
	while (count > 0) {
		int n = ibv_poll_cq(cq, count < BATCH ? count : BATCH, wc);
		for (int i = 0; i < n; i++)
			CHECK(wc[i].status == IBV_WC_SUCCESS);
		count -= n;
		if (n > 0)
			continue;
		if (armed) {
			void *unused;
			CHECK(!ibv_get_cq_event(cq->channel, &cq, &unused));
		} else {
			CHECK(!ibv_req_notify_cq(cq, 0));
		}
		armed = !armed;
	}
}

static inline int post_recv(struct ibv_qp *qp, uint64_t id, uint64_t addr, uint32_t length, uint32_t key)
{
	struct ibv_sge sge = {addr, length, key};
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;
	return ibv_post_recv(qp, &wr, &bad);
}

static inline int post_send(struct ibv_qp *qp, uint64_t id, uint64_t addr, uint32_t length, uint32_t key)
{
	struct ibv_sge sge = {addr, length, key};
	struct ibv_send_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	return ibv_post_send(qp, &wr, &bad);
}

static inline void fill_singly(struct rig *r)
{
	struct ibv_qp *qp = r->receiver;
	struct ibv_mr *mr = r->mr;
	for (int i = 0; i < DEPTH; i++)
		CHECK(!post_recv(qp, i, (uintptr_t)mr->addr + LARGE, ROOM, mr->lkey));
}

static inline void fill_in_batches(struct rig *r)
{
	struct ibv_qp *qp = r->receiver;
	struct ibv_mr *mr = r->mr;
	struct ibv_sge sge[BATCH];
	struct ibv_recv_wr wr[BATCH], *bad;
	for (int n = 0; n < DEPTH / BATCH; n++) {
		for (int i = 0; i < BATCH; i++) {
			sge[i] = (struct ibv_sge){(uintptr_t)mr->addr + LARGE, ROOM, mr->lkey};
			wr[i] = (struct ibv_recv_wr){.wr_id = i, .next = i + 1 < BATCH ? &wr[i + 1] : NULL, .sg_list = &sge[i], .num_sge = 1};
		}
		CHECK(!ibv_post_recv(qp, wr, &bad));
	}
}

static inline void poll_all(struct rig *r)
{
	struct ibv_wc wc[BATCH];
	for (int n = 0; n < DEPTH / BATCH; n++)
		CHECK(ibv_poll_cq(r->recv_cq, BATCH, wc) == BATCH);
}

static inline double poll_empty(struct rig *r, int count)
{
	struct ibv_wc wc[BATCH];
	struct ibv_cq *cq = r->recv_cq;
	double start = nanos();
	for (int i = 0; i < count; i++)
		CHECK(ibv_poll_cq(cq, BATCH, wc) == 0);
	return (nanos() - start) / count;
}
