/*
 * Connects to itself with librdmacm, for a count of the firmware's commands.
 *
 *   handshake ADDRESS PORT
 *
 * It says "ready" once it listens. Then for each line of its input it makes one
 * connection, with both QPs, and says "connected". The first QP's CQs serve all.
 */
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

static struct rdma_event_channel *events;

static void must(int failed, const char *what)
{
	if (failed) {
		perror(what);
		exit(1);
	}
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	must(rdma_get_cm_event(events, &event), "get_cm_event");
	must(event->event != type, rdma_event_str(event->event));
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *to;
	struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	struct rdma_cm_id *listener, *client, *server;

	setvbuf(stdout, NULL, _IOLBF, 0);
	must(!(events = rdma_create_event_channel()), "create_event_channel");
	must(rdma_getaddrinfo(argv[1], argv[2], &hints, &to), "getaddrinfo");
	must(rdma_create_id(events, &listener, NULL, RDMA_PS_TCP), "create_id");
	must(rdma_bind_addr(listener, to->ai_dst_addr) || rdma_listen(listener, 1), "listen");
	puts("ready");

	while (getchar() == '\n') {
		must(rdma_create_id(events, &client, NULL, RDMA_PS_TCP), "create_id");
		must(rdma_resolve_addr(client, NULL, to->ai_dst_addr, 60000), "resolve_addr");
		expect(RDMA_CM_EVENT_ADDR_RESOLVED);
		must(rdma_resolve_route(client, 60000), "resolve_route");
		expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
		must(rdma_create_qp(client, NULL, &qp) || rdma_connect(client, NULL), "connect");
		server = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
		must(rdma_create_qp(server, NULL, &qp) || rdma_accept(server, NULL), "accept");
		expect(RDMA_CM_EVENT_ESTABLISHED);
		expect(RDMA_CM_EVENT_ESTABLISHED);
		puts("connected");
	}
	return 0;
}
