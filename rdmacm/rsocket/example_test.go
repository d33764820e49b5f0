package rsocket_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

// must stands for the handling of errors.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// The address is that of an RDMA device's interface.
func Example() {
	ln := must(rsocket.Listen("192.0.2.1:0"))
	defer ln.Close()
	go func() {
		conn := must(ln.Accept())
		defer conn.Close()
		must(io.Copy(conn, conn))
	}()

	conn := must(rsocket.Dial(context.Background(), ln.Addr().String()))
	defer conn.Close()
	must(fmt.Fprintln(conn, "echo"))
	if err := conn.CloseWrite(); err != nil {
		panic(err)
	}
	must(io.Copy(os.Stdout, conn))
}

func greet(w http.ResponseWriter, r *http.Request) {
	must(fmt.Fprintf(w, "hello, %s, by %s\n", must(io.ReadAll(r.Body)), r.Proto))
}

func Example_http() {
	ln := must(rsocket.Listen("192.0.2.1:0"))
	server := &http.Server{Handler: http.HandlerFunc(greet)}
	defer server.Close()
	go func() { _ = server.Serve(ln) }()

	client := &http.Client{Transport: &http.Transport{DialContext: new(rsocket.Dialer).DialContext}}
	defer client.CloseIdleConnections()
	for _, name := range []string{"one", "two"} {
		reply := must(client.Post("http://"+ln.Addr().String(), "text/plain", strings.NewReader(name)))
		must(io.Copy(os.Stdout, reply.Body))
		_ = reply.Body.Close()
	}
}

// Package httptest supplies a certificate for example.com, and a client that trusts it.
func Example_tls() {
	server := &httptest.Server{
		Listener: must(rsocket.Listen("192.0.2.1:0")), Config: &http.Server{Handler: http.HandlerFunc(greet)}, EnableHTTP2: true,
	}
	server.StartTLS()
	defer server.Close()

	transport := server.Client().Transport.(*http.Transport)
	transport.DialContext = new(rsocket.Dialer).DialContext
	transport.TLSClientConfig.ServerName = "example.com"
	reply := must(server.Client().Post(server.URL, "text/plain", strings.NewReader("TLS")))
	defer reply.Body.Close()
	must(io.Copy(os.Stdout, reply.Body))
}
