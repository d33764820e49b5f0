package grpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

// check and must stand for the handling of errors.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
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

// The address is that of an RDMA device's interface.
func Example() {
	ctx := context.Background()
	ln := must(rsocket.Listen("192.0.2.1:0"))
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, echo{})
	go func() { check(server.Serve(ln)) }()
	defer server.GracefulStop()

	conn := must(grpc.NewClient("passthrough:///"+ln.Addr().String(),
		grpc.WithContextDialer(new(rsocket.Dialer).DialConn),
		grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	client := pb.NewTestServiceClient(conn)

	reply := must(client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte("unary")}}))
	fmt.Printf("%s\n", reply.Payload.Body)

	stream, body := must(client.FullDuplexCall(ctx)), bytes.Repeat([]byte("streaming "), 20_000)
	go func() {
		for range 5 {
			check(stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: body}}))
		}
		check(stream.CloseSend())
	}()
	intact := 0
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if check(err); bytes.Equal(reply.Payload.Body, body) {
			intact++
		}
	}
	fmt.Println(intact, "messages of", len(body), "bytes came back")
}
