package liketcp

import (
	"bufio"
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/big"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

// roleVariable makes the test binary a client or a server.
const roleVariable = "GOVERBS_LIKETCP_ROLE"

// The server's services, as offsets from its network's first port.
const (
	httpPort = iota
	httpsPort
	grpcPort
	copyPort
	tlsCopyPort
	closedPort
)

// A network is all that differs between the two runs of a program.
type network struct {
	listen    func(address string) (net.Listener, error)
	dial      func(ctx context.Context, network, address string) (net.Conn, error)
	server    netip.Addr
	firstPort uint16
}

func (n *network) address(service uint16) string {
	return netip.AddrPortFrom(n.server, n.firstPort+service).String()
}

func TestMain(m *testing.M) {
	role := strings.Fields(os.Getenv(roleVariable))
	if len(role) == 0 {
		m.Run()
		return
	}
	const memlock, nobody = 8, 65534 // RLIMIT_MEMLOCK
	assume(syscall.Setrlimit(memlock, &syscall.Rlimit{Cur: 8 << 20, Max: 8 << 20}))
	assume(syscall.Setgid(nobody))
	assume(syscall.Setuid(nobody))

	source := netip.MustParseAddr(role[2])
	n := &network{
		listen: func(address string) (net.Listener, error) { return net.Listen("tcp", address) },
		dial:   (&net.Dialer{LocalAddr: &net.TCPAddr{IP: source.AsSlice()}}).DialContext,
		server: netip.MustParseAddr(role[3]), firstPort: 7000,
	}
	if role[0] == "rsocket" {
		n.listen = func(address string) (net.Listener, error) { return rsocket.Listen(address) }
		n.dial = (&rsocket.Dialer{Source: rdmacm.Addr{IP: source}}).DialContext
		n.firstPort = 7100 // iWARP's ports are TCP's.
	}
	steps := map[string]func(){"listen": n.serve}
	if role[1] == "client" {
		steps = (&client{network: n}).steps()
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fmt.Println(lines.Text())
		steps[lines.Text()]()
	}
}

// assume makes an error the program's last outcome.
func assume(err error) {
	if err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
}

func must[T any](v T, err error) T {
	assume(err)
	return v
}

// payload is larger than a connection's buffers.
var payload = func() []byte {
	b := make([]byte, 300_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// short fits in them, so that a write of it returns before any has been sent.
var short = payload[:10_000]

func judge(name string, got, want []byte, err error) {
	if err == nil && bytes.Equal(got, want) {
		fmt.Printf("%s: intact\n", name)
	} else {
		fmt.Printf("%s: %d bytes of %d, as sent: %t, %v\n", name, len(got), len(want), bytes.HasPrefix(want, got), err)
	}
}

func judgeAll(name string, r io.Reader, want []byte) {
	got, err := io.ReadAll(r)
	judge(name, got, want, err)
}

// tlsConfig serves both sides, and has the same certificate in every process.
func (n *network) tlsConfig() *tls.Config {
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Unix(1<<33, 0), IPAddresses: []net.IP{n.server.AsSlice()}}
	der := must(x509.CreateCertificate(nil, template, template, key.Public(), key))
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(der)))
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: roots, ServerName: n.server.String()}
}
