/*
 * A peer on librdmacm's rsockets, which follows a script.
 *
 *	peer listen|dial ADDRESS PORT STEP...
 *
 *	open:SIZE        accept or make a connection, with buffers of SIZE if it dials and that is not 0
 *	send:TOTAL:CHUNK write the checked stream, from its start
 *	recv:TOTAL:CHUNK read it and check it
 *	slow:TOTAL:CHUNK the same, with a pause before each read
 *	both:TOTAL:CHUNK send and recv at once
 *	hold             wait for a byte on standard input
 *	shut, eof, close shut down writing, expect the stream's end, close
 */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PERIOD = 100003, LONGEST = 1 << 20 };

static unsigned char pattern[LONGEST + 2 * PERIOD], got[LONGEST];
static const char *step = "start";
static int fd;

static void must(int ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "%s: %s: %s\n", step, what, strerror(errno));
		exit(1);
	}
}

static long least(long a, long b) { return a < b ? a : b; }

static long put(long at, long n, int flags)
{
	n = rsend(fd, pattern + at % PERIOD, n, flags);
	if (n < 0 && flags && errno == EAGAIN)
		return 0;
	must(n > 0, "rsend");
	return n;
}

static long get(long at, long n, int flags)
{
	n = rrecv(fd, got, n, flags);
	if (n < 0 && flags && errno == EAGAIN)
		return 0;
	must(n > 0, "rrecv");
	must(!memcmp(got, pattern + at % PERIOD, n), "wrong bytes");
	return n;
}

static void both(long total, long chunk)
{
	for (long sent = 0, received = 0; sent < total || received < total;) {
		struct pollfd p = { fd, (sent < total ? POLLOUT : 0) | (received < total ? POLLIN : 0) };

		must(rpoll(&p, 1, -1) >= 0, "rpoll");
		if (sent < total)
			sent += put(sent, least(chunk, total - sent), MSG_DONTWAIT);
		if (received < total)
			received += get(received, least(LONGEST, total - received), MSG_DONTWAIT);
	}
}

static void dial(struct sockaddr_in *address, int size)
{
	must((fd = rsocket(AF_INET, SOCK_STREAM, 0)) >= 0, "rsocket");
	if (size) {
		int depth = 16;

		must(!rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size), "SO_SNDBUF");
		must(!rsetsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size), "SO_RCVBUF");
		must(!rsetsockopt(fd, SOL_RDMA, RDMA_RQSIZE, &depth, sizeof depth), "RDMA_RQSIZE");
	}
	must(!rconnect(fd, (struct sockaddr *)address, sizeof *address), "rconnect");
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	unsigned state = 1;
	int listener = -1;

	must(argc > 3 && inet_pton(AF_INET, argv[2], &address.sin_addr) == 1, "usage");
	address.sin_port = htons(atoi(argv[3]));
	for (long i = 0; i < PERIOD; i++)
		pattern[i] = (state = state * 1664525 + 1013904223) >> 24;
	for (long i = PERIOD; i + PERIOD <= (long)sizeof pattern; i += PERIOD)
		memcpy(pattern + i, pattern, PERIOD);

	if (!strcmp(argv[1], "listen")) {
		socklen_t size = sizeof address;

		must((listener = rsocket(AF_INET, SOCK_STREAM, 0)) >= 0, "rsocket");
		must(!rbind(listener, (struct sockaddr *)&address, size) && !rlisten(listener, 4), "rlisten");
		must(!rgetsockname(listener, (struct sockaddr *)&address, &size), "rgetsockname");
		printf("%d\n", ntohs(address.sin_port));
		fflush(stdout);
	}
	for (int i = 4; i < argc; i++) {
		char verb[8] = "";
		long total = 0, chunk = 0, at = 0;

		sscanf(step = argv[i], "%7[a-z]:%ld:%ld", verb, &total, &chunk);
		if (!strcmp(verb, "open") && listener >= 0) {
			must((fd = raccept(listener, NULL, NULL)) >= 0, "raccept");
		} else if (!strcmp(verb, "open")) {
			dial(&address, total);
		} else if (!strcmp(verb, "send")) {
			while (at < total)
				at += put(at, least(chunk, total - at), 0);
		} else if (!strcmp(verb, "recv") || !strcmp(verb, "slow")) {
			while (at < total) {
				if (verb[0] == 's')
					usleep(2000);
				at += get(at, least(chunk, total - at), 0);
			}
		} else if (!strcmp(verb, "both")) {
			both(total, chunk);
		} else if (!strcmp(verb, "hold")) {
			must(read(STDIN_FILENO, got, 1) == 1, "read");
		} else if (!strcmp(verb, "shut")) {
			must(!rshutdown(fd, SHUT_WR), "rshutdown");
		} else if (!strcmp(verb, "eof")) {
			must(rrecv(fd, got, 1, 0) == 0, "the stream did not end");
		} else {
			must(!strcmp(verb, "close") && !rclose(fd), "rclose");
		}
	}
	return 0;
}
