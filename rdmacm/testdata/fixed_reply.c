/*
 * A server that replies with fixed read depths, whatever it was offered, and
 * prints the events that follow.
 *
 *   fixed_reply ADDRESS PORT RESPONDER_RESOURCES INITIATOR_DEPTH...
 *
 * It serves one request for each pair of depths.
 */
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

static void must(int failed, const char *what)
{
	if (failed) {
		perror(what);
		exit(1);
	}
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *local;
	struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_cm_id *listener, *id;

	setvbuf(stdout, NULL, _IOLBF, 0);
	must(rdma_getaddrinfo(argv[1], argv[2], &hints, &local), "getaddrinfo");
	must(rdma_create_ep(&listener, local, NULL, &qp), "create_ep");
	must(rdma_listen(listener, 1), "listen");
	puts("listening");

	for (int i = 3; i + 1 < argc; i += 2) {
		struct rdma_conn_param reply = { .responder_resources = atoi(argv[i]), .initiator_depth = atoi(argv[i + 1]) };
		struct rdma_conn_param *got;

		must(rdma_get_request(listener, &id), "get_request");
		got = &id->event->param.conn;
		printf("asked to serve %d, may issue %d\n", got->responder_resources, got->initiator_depth);
		/* This waits for the outcome, and leaves its event in the ID. */
		rdma_accept(id, &reply);
		must(!id->event, "accept");
		got = &id->event->param.conn;
		printf("%s %d: %.*s\n", rdma_event_str(id->event->event), id->event->status, got->private_data_len,
		       got->private_data ? (const char *)got->private_data : "");
	}
	return 0;
}
