package mad_test

import (
	"bytes"
	"encoding"
	"encoding/binary"
	"encoding/hex"
	"encoding/xml"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/mad/perf"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
)

// A datagram is a message and the values that tshark should find in it, by
// tshark's names without "infiniband.".
type datagram struct {
	message *mad.Message
	want    map[string]string
}

// TestTsharkAgrees fills every field of every attribute with seeded values.
func TestTsharkAgrees(t *testing.T) {
	tshark := rdmatest.NeedProgram(t, "tshark")
	var all []datagram
	for seed := range uint64(16) {
		all = slices.Concat(all, saDatagrams(t, seed), smpDatagrams(t, seed), perfDatagrams(t, seed), cmDatagrams(t, seed))
	}
	cmd := exec.Command(tshark, "-n", "-r", "-", "-T", "pdml")
	cmd.Stdin = bytes.NewReader(capture(t, all))
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	var doc struct {
		Packets []element `xml:"packet"`
	}
	if err := xml.Unmarshal(out, &doc); err != nil || len(doc.Packets) != len(all) {
		t.Fatalf("tshark decoded %d packets of %d: %v", len(doc.Packets), len(all), err)
	}
	compared, failed := 0, make(map[string]bool)
	for i, d := range all {
		got := make(map[string]string)
		doc.Packets[i].collect(got)
		h := d.message.Header
		maps.Copy(d.want, map[string]string{
			"mad.baseversion": "1", "mad.mgmtclass": text(h.Class), "mad.classversion": text(h.ClassVersion), "mad.method": text(h.Method),
			"mad.transactionid": text(h.TID), "mad.attributeid": text(h.Attr), "mad.attributemodifier": text(h.Modifier),
		})
		for name, want := range d.want {
			if compared++; got[name] != want && !failed[name] {
				failed[name] = true
				t.Errorf("packet %d: tshark has %s = %q, want %q", i+1, name, got[name], want)
			}
		}
	}
	t.Logf("compared %d values in %d datagrams", compared, len(all))
}

type element struct {
	Name     string    `xml:"name,attr"`
	Show     string    `xml:"show,attr"`
	Children []element `xml:",any"`
}

func (e element) collect(into map[string]string) {
	if name, ok := strings.CutPrefix(e.Name, "infiniband."); ok {
		value := e.Show
		if n, err := strconv.ParseUint(value, 0, 64); err == nil {
			value = fmt.Sprint(n)
		}
		into[strings.ReplaceAll(name, "_key", "key")] = value
	}
	for _, c := range e.Children {
		c.collect(into)
	}
}

// capture wraps each datagram as RoCE v2 does, in a pcap file of raw IP.
func capture(t *testing.T, all []datagram) []byte {
	be := binary.BigEndian
	file := Must(binary.Append(nil, be, []uint32{0xa1b2c3d4, 2<<16 | 4, 0, 0, 65535, 101}))
	for _, d := range all {
		payload, err := d.message.MarshalBinary()
		if err != nil || len(payload) != mad.Size {
			t.Fatalf("%+v: %d bytes, %v", d.message.Header, len(payload), err)
		}
		const udpLength = 8 + 12 + 8 + mad.Size + 4
		qpn := uint32(d.message.Class.QPN())
		file = Must(binary.Append(file, be, []uint32{
			0, 0, 40 + udpLength, 40 + udpLength, // the record
			6 << 28, udpLength<<16 | 17<<8 | 64, 0x20010db8, 0, 0, 1, 0x20010db8, 0, 0, 2, // IPv6
			50000<<16 | 4791, udpLength << 16, // UDP
			0x64<<24 | 0xffff, qpn, 0, // BTH of a UD send
			0x80010000, qpn, // DETH
		}))
		file = append(append(file, payload...), 0, 0, 0, 0)
	}
	return file
}

// text writes a value as collect does.
func text[T any](value T) string { return textOf(reflect.ValueOf(value)) }

func textOf(v reflect.Value) string {
	switch v.Kind() {
	case reflect.Bool:
		return map[bool]string{false: "0", true: "1"}[v.Bool()]
	case reflect.Array:
		octets := make([]string, v.Len())
		for i := range octets {
			octets[i] = hex.EncodeToString([]byte{byte(v.Index(i).Uint())})
		}
		return strings.Join(octets, ":")
	case reflect.String, reflect.Struct:
		return fmt.Sprint(v.Interface())
	default:
		return fmt.Sprint(v.Uint())
	}
}

// fill gives every field of a struct a value that fits it.
func fill[T any](seed uint64) *T {
	var walk func(v reflect.Value)
	walk = func(v reflect.Value) {
		for f, fv := range v.Fields() {
			_, tag, _ := strings.Cut(f.Tag.Get("wire"), ",")
			seed = seed*31 + 17
			noise, width := wiretest.Bytes(seed, mad.Size), Must(strconv.Atoi(tag))
			switch kind := fv.Kind(); {
			case f.Type == reflect.TypeFor[netip.Addr]():
				fv.Set(reflect.ValueOf(netip.AddrFrom16([16]byte(noise))))
			case kind == reflect.Struct:
				walk(fv)
			case kind == reflect.Array:
				copy(fv.Bytes(), noise)
			case kind == reflect.String:
				fv.SetString("node " + hex.EncodeToString(noise[:8]))
			case kind == reflect.Bool:
				fv.SetBool(noise[0]&1 != 0)
			default:
				fv.SetUint(binary.BigEndian.Uint64(noise) >> (64 - width))
			}
		}
	}
	v := new(T)
	walk(reflect.ValueOf(v).Elem())
	return v
}

// values lists a struct's fields by tshark's names: the prefix and the field's
// own name in lower case, unless renames has "Field=name". A name that starts
// with "/" takes no prefix, and "-" is a field that tshark does not know.
func values[T any](prefix string, v T, renames string) map[string]string {
	want := make(map[string]string)
	for f, fv := range reflect.ValueOf(v).Fields() {
		name := strings.ToLower(f.Name)
		for rename := range strings.FieldsSeq(renames) {
			if to, ok := strings.CutPrefix(rename, f.Name+"="); ok {
				name = to
			}
		}
		if name != "-" {
			full, absolute := strings.CutPrefix(name, "/")
			if !absolute {
				full = prefix + name
			}
			want[full] = textOf(fv)
		}
	}
	return want
}

func merge(parts ...map[string]string) map[string]string {
	all := make(map[string]string)
	for _, p := range parts {
		maps.Copy(all, p)
	}
	return all
}

// sent returns the request that a query sends.
func sent(t *testing.T, query func(*mad.Client) error) (req *mad.Message) {
	c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, m *mad.Message) *mad.Message {
		req = m
		return withStatus(m, mad.StatusUnsupportedMethod)
	})
	if err := query(c); req == nil {
		t.Fatal(err)
	}
	return req
}

// answer returns the response to req that has an attribute at an offset.
func answer(req *mad.Message, offset int, attribute encoding.BinaryMarshaler) *mad.Message {
	return req.Reply(slices.Concat(req.Data[:offset], Must(attribute.MarshalBinary())))
}

func saDatagrams(t *testing.T, seed uint64) []datagram {
	ctx := t.Context()
	path, node, member, info := *fill[mad.PathRecord](seed), *fill[sa.NodeRecord](seed), *fill[sa.MCMemberRecord](seed), *fill[mad.ClassPortInfo](seed)
	pathValues := values("pathrecord.", path, "ServiceID=- QoSClass=-")
	getPath := sent(t, func(c *mad.Client) error {
		return ErrOf(sa.NewClient(c).Path(ctx, path, sa.PathDGID|sa.PathSGID|sa.PathMTU))
	})
	segment := answer(getPath, sa.HeaderSize, path)
	segment.Data = append(segment.Data, make([]byte, 220-len(segment.Data))...)
	segment.RMPP = mad.RMPPHeader{Version: 1, Type: mad.RMPPData, Active: true, First: true, Segment: 1, Length: 440 + uint32(seed)}
	return []datagram{
		{getPath, merge(pathValues, map[string]string{"sa.componentmask": text(uint(0x3000c)), "sa.attributeoffset": "8", "sa.smkey": "0"})},
		{segment, map[string]string{
			"rmpp.rmppversion": "1", "rmpp.rmpptype": "1", "rmpp.rmppflags": "3", "rmpp.segmentnumber": "1", "rmpp.payloadlength": text(segment.RMPP.Length),
		}},
		{
			sent(t, func(c *mad.Client) error { return ErrOf(sa.NewClient(c).Nodes(ctx, node, sa.NodePortGUID)) }),
			merge(values("nodeinfo.", node.NodeInfo, ""), values("nodedescription.", node.NodeDescription, ""),
				map[string]string{"sa.lid": text(node.LID), "sa.componentmask": "256"}),
		},
		{
			sent(t, func(c *mad.Client) error { return ErrOf(sa.NewClient(c).MCMember(ctx, member, sa.MCMemberMGID)) }),
			values("mcmemberrecord.", member, ""),
		},
		{
			answer(sent(t, func(c *mad.Client) error { return ErrOf(sa.NewClient(c).ClassPortInfo(ctx)) }), sa.HeaderSize, info),
			values("classportinfo.", info, "TrapHL=-"),
		},
	}
}

func smpDatagrams(t *testing.T, seed uint64) []datagram {
	ctx, mkey, byLID := t.Context(), 0x0123456789abcdef+seed, smp.Route{LID: 7}
	node, name, sw, port := *fill[smp.NodeInfo](seed), *fill[smp.NodeDescription](seed), *fill[smp.SwitchInfo](seed), *fill[smp.PortInfo](seed)
	route := smp.Route{Ports: wiretest.Bytes(seed, smp.MaxHops-4*int(seed))}
	var path [64]byte
	copy(path[1:], route.Ports)
	directed := sent(t, func(c *mad.Client) error {
		return ErrOf(smp.NewClient(c, &smp.ClientConfig{MKey: mkey}).NodeInfo(ctx, route))
	})
	return []datagram{
		{directed, map[string]string{
			"smplid.mkey": text(mkey), "smpdirected.hoppointer": "0", "smpdirected.hopcount": fmt.Sprint(len(route.Ports)),
			"smpdirected.drslid": "65535", "smpdirected.drdlid": "65535", "smpdirected.initialpath": text(path), "smpdirected.smpstatus": "0",
		}},
		{answer(directed, 40, node), merge(values("nodeinfo.", node, ""), map[string]string{"smpdirected.smpstatus": "32768"})},
		{
			answer(sent(t, func(c *mad.Client) error {
				return ErrOf(smp.NewClient(c, &smp.ClientConfig{MKey: mkey}).NodeDescription(ctx, byLID))
			}), 40, name),
			merge(values("nodedescription.", name, ""), map[string]string{"smplid.mkey": text(mkey)}),
		},
		{
			answer(sent(t, func(c *mad.Client) error {
				return ErrOf(smp.NewClient(c, &smp.ClientConfig{MKey: mkey}).SwitchInfo(ctx, byLID))
			}), 40, sw),
			values("switchinfo.", sw, "EnhancedPort0=enhancedportzero MulticastFDBTop=-"),
		},
		{
			answer(sent(t, func(c *mad.Client) error {
				return ErrOf(smp.NewClient(c, &smp.ClientConfig{MKey: mkey}).PortInfo(ctx, byLID, 5))
			}), 40, port),
			values("portinfo.", port, `GIDPrefix=guid MulticastPKeyTrapSuppression=- CapabilityMask2=-
				LinkSpeedExtActive=- LinkSpeedExtSupported=- LinkSpeedExtEnabled=-`),
		},
	}
}

func perfDatagrams(t *testing.T, seed uint64) []datagram {
	ctx, plain, extended := t.Context(), *fill[perf.PortCounters](seed), *fill[perf.PortCountersExtended](seed)
	return []datagram{
		{
			answer(sent(t, func(c *mad.Client) error { return ErrOf(perf.NewClient(c).PortCounters(ctx, somewhere, 1)) }), 40, plain),
			values("portcounters.", plain, "CounterSelect2=- QP1Dropped=- PortXmitWait=-"),
		},
		{
			answer(sent(t, func(c *mad.Client) error { return ErrOf(perf.NewClient(c).PortCountersExtended(ctx, somewhere, 1)) }), 40, extended),
			values("portcounters_ext.", extended, "CounterSelect2=- Errors=-"),
		},
	}
}

// cmDatagrams leaves what tshark cannot decode, such as MRA and SIDR, to
// package cm's own tests.
func cmDatagrams(_ *testing.T, seed uint64) []datagram {
	req, rep, rtu, rej, dreq, drep := fill[cm.REQ](seed), fill[cm.REP](seed), fill[cm.RTU](seed), fill[cm.REJ](seed), fill[cm.DREQ](seed), fill[cm.DREP](seed)
	rej.RejectInfoLength %= 73
	// tshark 4.0 takes the flow label and the rate from the wrong bytes.
	const pathNames = `LocalPortLID=locallid RemotePortLID=remotelid LocalPortGID=localgid RemotePortGID=remotegid
		FlowLabel=- PacketRate=- TrafficClass=tfcclass HopLimit=hoplim LocalACKTimeout=localacktout`
	alternateGIDs := map[string]string{
		"cm.req.alt_localgid": text(req.Alternate.LocalPortGID.As16()), "cm.req.alt_remotegid": text(req.Alternate.RemotePortGID.As16()),
	}
	return []datagram{
		{Must(cm.Encode(seed, req)), merge(values("cm.req.", *req, `LocalCommID=/cm.req VendorID=- ResponderResources=responderres
			InitiatorDepth=initdepth RemoteCMResponseTimeout=remoteresptout TransportServiceType=transpsvctype
			EndToEndFlowControl=e2eflowctrl StartingPSN=startpsn LocalCMResponseTimeout=localresptout RetryCount=retrcount
			PartitionKey=pkey PathPacketPayloadMTU=pppmtu RDCExists=rdcexist RNRRetryCount=rnrretrcount MaxCMRetries=maxcmretr
			ExtendedTransportType=ext_transport Primary=- Alternate=- PrivateData=private`),
			values("cm.req.prim_", req.Primary, pathNames), values("cm.req.alt_", req.Alternate, pathNames), alternateGIDs)},
		{Must(cm.Encode(seed, rep)), values("cm.rep.", *rep, `LocalCommID=/cm.rep VendorIDHigh=- VendorIDMiddle=- VendorIDLow=-
			StartingPSN=startpsn ResponderResources=respres InitiatorDepth=initdepth TargetACKDelay=tgtackdelay
			FailoverAccepted=failoveracc EndToEndFlowControl=e2eflowctrl RNRRetryCount=rnrretrcount PrivateData=private`)},
		{Must(cm.Encode(seed, rtu)), values("cm.rtu.", *rtu, "PrivateData=private")},
		{Must(cm.Encode(seed, rej)), values("cm.rej.", *rej, "MessageRejected=msgrej RejectInfoLength=rejinfolen PrivateData=private")},
		{Must(cm.Encode(seed, dreq)), values("cm.dreq.", *dreq, "RemoteQPN=/cm.req.remoteqpneecn PrivateData=private")},
		{Must(cm.Encode(seed, drep)), values("cm.drsp.", *drep, "PrivateData=private")},
	}
}
