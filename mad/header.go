package mad

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A Class is a management class.
type Class uint8

// The classes that have a subpackage. Those from ClassVendor to ClassVendor+31
// are for anyone with an OUI, and have RMPP.
const (
	ClassSubnet         Class = 0x01
	ClassSA             Class = 0x03
	ClassPerf           Class = 0x04
	ClassCM             Class = 0x07
	ClassVendor         Class = 0x30
	ClassSubnetDirected Class = 0x81
)

const (
	classBaseboard   Class = 0x05
	classDevice      Class = 0x06
	classDeviceAdmin Class = 0x10
	classBootInfo    Class = 0x12
)

var classNames = map[Class]string{ClassSubnet: "Subn", ClassSubnetDirected: "Subn", ClassSA: "SubnAdm", ClassPerf: "Perf", ClassCM: "ComMgt"}

func (c Class) String() string { return cmp.Or(classNames[c], fmt.Sprintf("Class(%#02x)", uint8(c))) }

// QPN returns the queue pair that receives the class: 0 or 1.
func (c Class) QPN() work.QPN {
	if c == ClassSubnet || c == ClassSubnetDirected {
		return 0
	}
	return 1
}

func (c Class) hasOUI() bool { return c >= ClassVendor && c < ClassVendor+32 }

// rmppOffset returns the length of the headers that every RMPP segment
// repeats, or 0 if the class has no RMPP.
func (c Class) rmppOffset() int {
	switch {
	case c == ClassSA:
		return 56
	case c == classDevice, c == classDeviceAdmin, c == classBootInfo:
		return 64
	case c.hasOUI():
		return 40
	}
	return 0
}

func (c Class) hasRMPP() bool { return c.rmppOffset() != 0 }

// A Method is what a message asks for or answers.
type Method uint8

// The common methods, and the subnet administrator's GetTable.
const (
	MethodGet          Method = 0x01
	MethodSet          Method = 0x02
	MethodSend         Method = 0x03
	MethodTrap         Method = 0x05
	MethodReport       Method = 0x06
	MethodTrapRepress  Method = 0x07
	MethodGetTable     Method = 0x12
	MethodGetResp      Method = 0x81
	MethodReportResp   Method = 0x86
	MethodGetTableResp Method = 0x92
)

const responseBit Method = 0x80

var methodNames = map[Method]string{
	MethodGet: "Get", MethodSet: "Set", MethodSend: "Send", MethodTrap: "Trap", MethodReport: "Report",
	MethodTrapRepress: "TrapRepress", MethodGetTable: "GetTable", MethodGetResp: "GetResp",
	MethodReportResp: "ReportResp", MethodGetTableResp: "GetTableResp",
}

func (m Method) String() string {
	return cmp.Or(methodNames[m], fmt.Sprintf("Method(%#02x)", uint8(m)))
}

// An AttrID names an attribute within its class.
type AttrID uint16

// A Header is the start of every message. The base version is always 1.
type Header struct {
	Class        Class  `wire:"8,8"`
	ClassVersion uint8  `wire:"16,8"`
	Method       Method `wire:"24,8"`
	// Status is zero in a request. It leaves out the direction bit of a
	// directed route, which is derived from Method.
	Status        Status `wire:"32,16"`
	ClassSpecific uint16 `wire:"48,16"`
	// TID is the transaction ID. In a request the transport sets its upper
	// 32 bits, and a Client the lower.
	TID      uint64 `wire:"64,64"`
	Attr     AttrID `wire:"128,16"`
	Modifier uint32 `wire:"160,32"`
}

const (
	baseVersion = 1
	headerSize  = 24

	directionInbound Status = 0x8000
)

var headerLayout = wire.New[Header](headerSize)

func (h Header) isResponse() bool {
	return h.Method&responseBit != 0 || h.Method == MethodTrapRepress || h.Class == classBaseboard && h.Modifier&1 != 0
}

// op names the operation, for errors.
func (h Header) op() string {
	return fmt.Sprintf("%v %v of attribute %#04x", h.Class, h.Method, uint16(h.Attr))
}
