/* The C peer of ../main.go. It prints the figure for the step that is named, or else each step and its count. */
#include <fcntl.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(x) do { if (!(x)) { perror(#x); exit(1); } } while (0)

enum { TRIES = 5, COUNTER_OFFSET = 208, REGION = 64 << 10, ROCE_V2_IPV4 = 3 };
enum { OPEN, AH, CONNECT, ACTIVATE, REGISTER, STEPS };
static const char *names[STEPS] = {"open", "ah", "connect", "activate", "register"};
static int fewest[STEPS] = {-1, -1, -1, -1, -1};

static int commands(void)
{
	glob_t found;
	int total = 0;
	CHECK(!glob("/sys/class/infiniband/*/device/config", 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		int count, fd = open(found.gl_pathv[i], O_RDONLY);
		CHECK(pread(fd, &count, 4, COUNTER_OFFSET) == 4 && !close(fd));
		total += count;
	}
	globfree(&found);
	return total;
}

#define STEP(step, work) do { \
	if (step != OPEN && argc > 1 && strcmp(argv[1], names[step])) \
		break; \
	int before = commands(); \
	work; \
	int n = commands() - before; \
	if (fewest[step] < 0 || n < fewest[step]) \
		fewest[step] = n; \
} while (0)

/* Opens the device whose name sorts first. */
static struct ibv_context *open_first(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL), *first;
	struct ibv_context *ctx;
	CHECK(devices && (first = devices[0]));
	for (int i = 1; devices[i]; i++)
		if (strcmp(devices[i]->name, first->name) < 0)
			first = devices[i];
	CHECK(ctx = ibv_open_device(first));
	ibv_free_device_list(devices);
	return ctx;
}

static void ready_qp(struct ibv_pd *pd, struct ibv_cq *cq, enum ibv_qp_type type, struct ibv_ah_attr *path)
{
	struct ibv_qp_init_attr config = {.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = {16, 16, 1, 1, 0}};
	struct ibv_qp *qp;
	CHECK(qp = ibv_create_qp(pd, &config));
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .ah_attr = *path,
		.min_rnr_timer = 12, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
	};
	int rc = type == IBV_QPT_RC;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)));
	a.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | rc * (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
							  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
	a.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN |
			     rc * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));
}

int main(int argc, char **argv)
{
	/* The address is found beforehand, and is not counted. */
	struct ibv_context *ctx = open_first();
	struct ibv_port_attr port;
	CHECK(!ibv_query_port(ctx, 1, &port));
	struct ibv_ah_attr path = {
		.dlid = port.lid, .port_num = 1, .is_global = 1,
		.grh = {.hop_limit = 64, .sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET ? ROCE_V2_IPV4 : 0},
	};
	CHECK(!ibv_query_gid(ctx, 1, path.grh.sgid_index, &path.grh.dgid) && !ibv_close_device(ctx));

	for (int i = 0; i < TRIES; i++) {
		struct ibv_pd *pd;
		struct ibv_cq *cq;
		struct ibv_mr *mr = NULL;
		STEP(OPEN, ctx = open_first());
		CHECK((pd = ibv_alloc_pd(ctx)) && (cq = ibv_create_cq(ctx, 64, NULL, NULL, 0)));
		STEP(AH, CHECK(ibv_create_ah(pd, &path)));
		if (port.link_layer != IBV_LINK_LAYER_UNSPECIFIED)
			STEP(CONNECT, ready_qp(pd, cq, IBV_QPT_RC, &path));
		STEP(ACTIVATE, ready_qp(pd, cq, IBV_QPT_UD, &path));
		STEP(REGISTER, CHECK(mr = ibv_reg_mr(pd, aligned_alloc(4096, REGION), REGION, IBV_ACCESS_LOCAL_WRITE)));
		/* mlx5_ib keeps the key of a closed region for the next. */
		CHECK((!mr || !ibv_dereg_mr(mr)) && !ibv_close_device(ctx));
	}
	for (int step = 0; step < STEPS; step++) {
		if (fewest[step] >= 0 && (argc == 1 || !strcmp(argv[1], names[step])))
			printf("%s %d\n", argc == 1 ? names[step] : "figure", fewest[step]);
	}
	return 0;
}
