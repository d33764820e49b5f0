package liketcp

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

func (n *network) serve() {
	serve := func(service uint16, with func(net.Listener) error) {
		ln := must(n.listen(n.address(service)))
		go func() { assume(with(ln)) }()
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); err == nil {
			_, _ = w.Write(body) // The client judges what comes.
		}
	})
	mux.HandleFunc("/payload", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(payload) })
	serve(httpPort, (&http.Server{Handler: mux}).Serve)
	serve(httpsPort, func(ln net.Listener) error {
		return (&http.Server{Handler: mux, TLSConfig: n.tlsConfig()}).ServeTLS(ln, "", "")
	})
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, echo{})
	serve(grpcPort, server.Serve)
	serve(copyPort, takeCopies)
	serve(tlsCopyPort, func(ln net.Listener) error { return takeCopies(tls.NewListener(ln, n.tlsConfig())) })
	fmt.Println("listening")
}

// takeCopies judges each connection that brings a line with its name, and then data.
func takeCopies(ln net.Listener) error {
	for {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			r := bufio.NewReader(c)
			if name, err := r.ReadString('\n'); err == nil {
				judgeAll(strings.TrimSpace(name), r, short)
			}
		}()
	}
}

// echo is gRPC's own test service, answering each payload with itself.
type echo struct {
	pb.UnimplementedTestServiceServer
}

func (echo) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.Payload}, nil
}

func (echo) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.Send(&pb.StreamingOutputCallResponse{Payload: request.Payload}); err != nil {
			return err
		}
	}
}
