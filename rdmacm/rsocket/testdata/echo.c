/*
 * An ordinary TCP program, which echoes one connection until it ends.
 *
 *	echo ADDRESS PORT	connect
 *	echo ADDRESS 0		listen, and print the port
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void must(int ok, const char *what)
{
	if (!ok) {
		perror(what);
		exit(1);
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in in = { .sin_family = AF_INET };
	struct sockaddr *address = (struct sockaddr *)&in;
	socklen_t size = sizeof in;
	static char buffer[20000];
	ssize_t n, written;
	int fd;

	must(argc == 3 && inet_pton(AF_INET, argv[1], &in.sin_addr) == 1, "usage");
	in.sin_port = htons(atoi(argv[2]));
	must((fd = socket(AF_INET, SOCK_STREAM, 0)) >= 0, "socket");
	if (in.sin_port) {
		must(!connect(fd, address, size), "connect");
	} else {
		must(!bind(fd, address, size) && !listen(fd, 1) && !getsockname(fd, address, &size), "listen");
		printf("%d\n", ntohs(in.sin_port));
		fflush(stdout);
		must((fd = accept(fd, NULL, NULL)) >= 0, "accept");
	}
	while ((n = read(fd, buffer, sizeof buffer)) > 0)
		for (ssize_t at = 0; at < n; at += written)
			must((written = write(fd, buffer + at, n - at)) > 0, "write");
	must(n == 0, "read");
	must(!close(fd), "close");
	return 0;
}
