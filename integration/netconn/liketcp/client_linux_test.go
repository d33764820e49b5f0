package liketcp

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

// One client holds a crowd of connections open, and the other's burst comes on top. On an adapter
// the two together are more than the server's locked memory holds.
const crowd, burst = 100, 40

type client struct {
	*network
	http *http.Client
	grpc pb.TestServiceClient
	// These are connected early, so that an outage meets their data.
	old, plain net.Conn
	secure     *tls.Conn
	held       [crowd]net.Conn
}

func (c *client) steps() map[string]func() {
	return map[string]func(){
		"connect": c.connect, "talk": c.talk, "crowd": c.crowd, "burst": c.burst, "disperse": c.disperse,
		"copy and Close": func() {
			together(
				func() { upload("copy, then Close", c.plain, c.plain.Close) },
				func() { upload("copy over TLS, then Close", c.secure, c.secure.Close) })
			os.Exit(0)
		},
		"copy and CloseWrite": func() {
			upload("copy, then CloseWrite", c.plain, c.plain.(interface{ CloseWrite() error }).CloseWrite)
			os.Exit(0)
		},
	}
}

func together(all ...func()) {
	var wg sync.WaitGroup
	for _, f := range all {
		wg.Go(f)
	}
	wg.Wait()
}

func (c *client) open(service uint16) (net.Conn, error) {
	return c.dial(context.Background(), "tcp", c.address(service))
}

func (c *client) urls() []string {
	return []string{"http://" + c.address(httpPort), "https://" + c.address(httpsPort)}
}

func (c *client) connect() {
	if _, err := c.open(closedPort); errors.Is(err, syscall.ECONNREFUSED) {
		fmt.Println("a closed port: refused")
	} else {
		fmt.Println("a closed port:", err)
	}

	c.old, c.plain = must(c.open(httpPort)), must(c.open(copyPort))
	assume(c.plain.SetReadDeadline(time.Now().Add(10 * time.Millisecond)))
	if _, err := c.plain.Read(make([]byte, 1)); os.IsTimeout(err) {
		fmt.Println("a read with a deadline: timed out")
	} else {
		fmt.Println("a read with a deadline:", err)
	}
	c.secure = tls.Client(must(c.open(tlsCopyPort)), c.tlsConfig())
	assume(c.secure.Handshake())

	c.http = &http.Client{Transport: &http.Transport{DialContext: c.dial, TLSClientConfig: c.tlsConfig(), ForceAttemptHTTP2: true}}
	for _, url := range c.urls() {
		response := must(c.http.Get(url))
		assume(response.Body.Close())
		fmt.Printf("%s: connected\n", response.Proto)
	}
	c.grpc = pb.NewTestServiceClient(must(grpc.NewClient("passthrough:///"+c.address(grpcPort),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return c.dial(ctx, "tcp", address) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()))))
	must(c.grpc.UnaryCall(context.Background(), &pb.SimpleRequest{}))
	fmt.Println("gRPC: connected")
}

func (c *client) talk() {
	post := func(url string) func() {
		return func() {
			response := must(c.http.Post(url, "application/octet-stream", bytes.NewReader(payload)))
			defer response.Body.Close()
			judgeAll(response.Proto+" echo", response.Body, payload)
		}
	}
	together(post(c.urls()[0]), post(c.urls()[1]), c.callAndStream, func() {
		defer c.old.Close()
		must(io.WriteString(c.old, "GET /payload HTTP/1.0\r\n\r\n"))
		response := must(http.ReadResponse(bufio.NewReader(c.old), nil))
		judgeAll("an answer that ends with Close", response.Body, payload)
	})
}

func (c *client) callAndStream() {
	reply, err := c.grpc.UnaryCall(context.Background(), &pb.SimpleRequest{Payload: &pb.Payload{Body: short}})
	judge("gRPC call", reply.GetPayload().GetBody(), short, err)

	stream := must(c.grpc.FullDuplexCall(context.Background()))
	go func() {
		for piece := range slices.Chunk(payload, 30_000) {
			assume(stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: piece}}))
		}
		assume(stream.CloseSend())
	}()
	var got []byte
	for err = nil; err == nil; {
		var piece *pb.StreamingOutputCallResponse
		piece, err = stream.Recv()
		got = append(got, piece.GetPayload().GetBody()...)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	judge("gRPC stream", got, payload, err)
}

// ask makes a request on a new connection, which it leaves open.
func (c *client) ask() net.Conn {
	conn := must(c.open(httpPort))
	must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: server\r\n\r\n"))
	if response := must(http.ReadResponse(bufio.NewReader(conn), nil)); response.StatusCode != http.StatusOK {
		assume(errors.New(response.Status))
	}
	return conn
}

func times(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

func (c *client) crowd() {
	times(crowd, func(i int) { c.held[i] = c.ask() })
	fmt.Println(crowd, "answers, with all their connections open")
}

func (c *client) burst() {
	times(burst, func(int) { assume(c.ask().Close()) })
	fmt.Println(burst, "answers")
}

func (c *client) disperse() {
	times(crowd, func(i int) { assume(c.held[i].Close()) })
	assume(c.ask().Close())
	fmt.Println("the next request: answered")
}

func upload(name string, to io.Writer, finish func() error) {
	_, err := io.Copy(to, io.MultiReader(bytes.NewBufferString(name+"\n"), bytes.NewReader(short)))
	fmt.Printf("%s: %v\n", name, errors.Join(err, finish()))
}
