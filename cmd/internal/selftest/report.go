package selftest

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/uverbs"
)

// A label says which check a line is for.
type label struct {
	Device    string `json:"device"`
	Port      int    `json:"port,omitempty"`
	Transport string `json:"transport,omitempty"`
	Check     string `json:"check"`
}

// The records of --json, which tell themselves apart by Type.
type (
	systemRecord struct {
		Type     string `json:"type"`
		Goverbs  string `json:"goverbs"`
		Go       string `json:"go"`
		Platform string `json:"platform"`
		Kernel   string `json:"kernel"`
		PageSize int    `json:"page_size"`
	}
	deviceRecord struct {
		Type       string `json:"type"`
		Device     string `json:"device"`
		Driver     string `json:"driver,omitempty"`
		NodeType   string `json:"node_type,omitempty"`
		Firmware   string `json:"fw_ver,omitempty"`
		PCIAddress string `json:"pci_address,omitempty"`
	}
	checkRecord struct {
		Type string `json:"type"`
		label
		Outcome outcome `json:"outcome"`
		Detail  string  `json:"detail,omitempty"`
		Seconds float64 `json:"seconds"`
	}
	summaryRecord struct {
		Type       string  `json:"type"`
		Passed     int     `json:"passed"`
		Failed     int     `json:"failed"`
		NotOffered int     `json:"not_offered"`
		NotTested  int     `json:"not_tested"`
		Seconds    float64 `json:"seconds"`
	}
)

// A printer writes each line as soon as it is known, so that a crash loses none. cli.Main reports a
// failure to write.
type printer struct {
	w      io.Writer
	json   bool
	counts map[outcome]int
}

func (p *printer) text(format string, args ...any) {
	if !p.json {
		_, _ = fmt.Fprintf(p.w, format, args...)
	}
}

func record[T systemRecord | deviceRecord | checkRecord | summaryRecord](p *printer, r T) {
	if p.json {
		_ = json.NewEncoder(p.w).Encode(r)
	}
}

func (p *printer) system() {
	p.counts = map[outcome]int{}
	r := systemRecord{"system", cli.Version(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, "unknown", os.Getpagesize()}
	if name := new(unix.Utsname); unix.Uname(name) == nil {
		r.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	record(p, r)
	p.text("goverbs %s, %s, %s, kernel %s, pages of %d bytes\n", r.Goverbs, r.Go, r.Platform, r.Kernel, r.PageSize)
}

func (p *printer) device(info *uverbs.DeviceInfo) {
	r := deviceRecord{Type: "device", Device: info.Name, Driver: info.Driver, Firmware: info.Firmware, PCIAddress: info.PCIAddress}
	if info.Type != 0 {
		r.NodeType = info.Type.String()
	}
	record(p, r)
	line := r.Device
	for _, part := range [][2]string{{"driver", r.Driver}, {"type", r.NodeType}, {"firmware", r.Firmware}, {"PCI", r.PCIAddress}} {
		if part[1] != "" {
			line += ", " + part[0] + " " + part[1]
		}
	}
	p.text("\n%s\n", line)
}

// begin names the check before it runs, so that a crash shows which it was.
func (p *printer) begin(l label) { p.text("  %-28s ", strings.TrimSpace(l.Transport+" "+l.Check)) }

func (p *printer) end(l label, v verdict, took time.Duration) {
	p.counts[v.outcome]++
	detail := strings.ReplaceAll(v.detail, "\n", "; ")
	record(p, checkRecord{"check", l, v.outcome, detail, took.Seconds()})
	word := string(v.outcome)
	if v.outcome == failed {
		word = "FAIL"
	}
	p.text("%s\n", strings.TrimSpace(word+"  "+detail))
}

func (p *printer) summary(took time.Duration) summaryRecord {
	r := summaryRecord{"summary", p.counts[passed], p.counts[failed], p.counts[notOffered], p.counts[notTested], took.Seconds()}
	record(p, r)
	p.text("\n%d passed, %d failed, %d not offered, %d not tested, in %.1f s\n", r.Passed, r.Failed, r.NotOffered, r.NotTested, r.Seconds)
	return r
}
