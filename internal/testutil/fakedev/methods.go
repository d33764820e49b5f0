//go:build linux

package fakedev

import (
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Attributes that only libibverbs sends.
const (
	attrCoreSupport   = 1
	attrGIDTableFlags = 1
	attrCQEventFD     = 7
	attrQPFlags       = 10
	attrQPEventFD     = 12
	attrSRQEventFD    = 10
)

var getContext = sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_GET_CONTEXT}

var coreMethods = map[sys.Method]*method{
	{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_INVOKE_WRITE}: {"write", nil, withDriverData(
		param{abi.UVERBS_ATTR_WRITE_CMD, "verb", input, needed, 8},
		param{abi.UVERBS_ATTR_CORE_IN, "request", input, optional, 0},
		param{abi.UVERBS_ATTR_CORE_OUT, "response", output, optional, 0},
	)},
	getContext: {"get context", (*Kernel).getContext, withDriverData(
		param{abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, "vectors", output, optional, 4},
		param{attrCoreSupport, "core support", output, optional, 8},
	)},
	{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_PORT}: {"query port", (*Kernel).queryPort, []param{
		{abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, "port", input, needed, 8},
		{abi.UVERBS_ATTR_QUERY_PORT_RESP, "response", output, needed, 0},
	}},
	{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_GID_ENTRY}: {"query GID", (*Kernel).queryGID, []param{
		{abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT, "port", input, needed, 8},
		{abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, "index", input, needed, 8},
		{abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, "flags", input, needed, 0},
		{abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, "entry", output, needed, 0},
	}},
	{Object: abi.UVERBS_OBJECT_DEVICE, ID: abi.UVERBS_METHOD_QUERY_GID_TABLE}: {"query GIDs", (*Kernel).queryGIDs, []param{
		{abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, "entry size", input, needed, 8},
		{attrGIDTableFlags, "flags", input, optional, 0},
		{abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, "entries", output, needed, 0},
		{abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, "count", output, needed, 8},
	}},
	{Object: abi.UVERBS_OBJECT_ASYNC_EVENT, ID: abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC}: {"create event file", (*Kernel).createEventFile, []param{
		{abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, "fd", created, needed, 0},
	}},
	{Object: abi.UVERBS_OBJECT_MR, ID: abi.UVERBS_METHOD_REG_DMABUF_MR}: {"register dma-buf", (*Kernel).registerDMABuf, []param{
		{abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE, "handle", created, needed, 0},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, "PD", reference, needed, 0},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_OFFSET, "offset", input, needed, 8},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_LENGTH, "length", input, needed, 8},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_IOVA, "IOVA", input, needed, 8},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_FD, "fd", input, needed, 4},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, "access", input, optional, 0},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, "local key", output, needed, 4},
		{abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, "remote key", output, needed, 4},
	}},
	{Object: abi.UVERBS_OBJECT_CQ, ID: abi.UVERBS_METHOD_CQ_CREATE}: {"create CQ", (*Kernel).createCQ, withDriverData(
		param{abi.UVERBS_ATTR_CREATE_CQ_HANDLE, "handle", created, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_CQ_CQE, "depth", input, needed, 4},
		param{abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, "user handle", private, needed, 8},
		param{abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, "channel", descriptor, optional, 0},
		param{abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, "vector", input, needed, 4},
		param{abi.UVERBS_ATTR_CREATE_CQ_FLAGS, "flags", input, optional, 0},
		param{abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, "granted", output, needed, 4},
		param{attrCQEventFD, "event file", descriptor, optional, 0},
	)},
	{Object: abi.UVERBS_OBJECT_QP, ID: abi.UVERBS_METHOD_QP_CREATE}: {"create QP", (*Kernel).createQP, withDriverData(
		param{abi.UVERBS_ATTR_CREATE_QP_HANDLE, "handle", created, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, "PD", reference, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, "SRQ", reference, optional, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, "send CQ", reference, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, "receive CQ", reference, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, "user handle", private, needed, 8},
		param{abi.UVERBS_ATTR_CREATE_QP_CAP, "capacities", input, needed, 20},
		param{abi.UVERBS_ATTR_CREATE_QP_TYPE, "type", input, needed, 8},
		param{attrQPFlags, "flags", input, optional, 0},
		param{attrQPEventFD, "event file", descriptor, optional, 0},
		param{abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, "granted", output, needed, 20},
		param{abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, "number", output, needed, 4},
	)},
	{Object: abi.UVERBS_OBJECT_SRQ, ID: abi.UVERBS_METHOD_SRQ_CREATE}: {"create SRQ", (*Kernel).createSRQ, withDriverData(
		param{abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, "handle", created, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, "PD", reference, needed, 0},
		param{abi.UVERBS_ATTR_CREATE_SRQ_TYPE, "type", input, needed, 8},
		param{abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, "user handle", private, needed, 8},
		param{abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, "depth", input, needed, 4},
		param{abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE, "SGEs", input, needed, 4},
		param{abi.UVERBS_ATTR_CREATE_SRQ_LIMIT, "limit", input, needed, 4},
		param{attrSRQEventFD, "event file", descriptor, optional, 0},
		param{abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, "granted depth", output, needed, 4},
		param{abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, "granted SGEs", output, needed, 4},
		param{attrSRQNumber, "number", output, optional, 4},
	)},
	{Object: abi.UVERBS_OBJECT_PD, ID: abi.UVERBS_METHOD_PD_DESTROY}:   destructor(kindPD, 0, 0),
	{Object: abi.UVERBS_OBJECT_MR, ID: abi.UVERBS_METHOD_MR_DESTROY}:   destructor(kindMR, 0, 0),
	{Object: abi.UVERBS_OBJECT_MW, ID: abi.UVERBS_METHOD_MW_DESTROY}:   destructor(kindMW, 0, 0),
	{Object: abi.UVERBS_OBJECT_AH, ID: abi.UVERBS_METHOD_AH_DESTROY}:   destructor(kindAH, 0, 0),
	{Object: abi.UVERBS_OBJECT_CQ, ID: abi.UVERBS_METHOD_CQ_DESTROY}:   destructor(kindCQ, 0, 8),
	{Object: abi.UVERBS_OBJECT_QP, ID: abi.UVERBS_METHOD_QP_DESTROY}:   destructor(kindQP, 0, 4),
	{Object: abi.UVERBS_OBJECT_SRQ, ID: abi.UVERBS_METHOD_SRQ_DESTROY}: destructor(kindSRQ, 0, 4),
}

const attrSRQNumber = 13

// destructor returns a method that destroys an object. The attribute after the handle, if it has a
// size, counts the object's events that were read, of which this kernel keeps no count.
func destructor(of kind, handle, countSize uint16) *method {
	m := &method{name: "destroy " + of.String(), params: []param{{handle, "handle", reference, needed, 0}}}
	if countSize > 0 {
		m.params = append(m.params, param{handle + 1, "events", output, needed, countSize})
	}
	m.run = func(k *Kernel, c *command) error {
		o := k.objects[uint32(c.value(handle))]
		if o == nil || o.base().kind != of {
			return refuse(syscall.ENOENT, "%#x is no %s", c.value(handle), of)
		}
		if err := k.destroy(o); err != nil {
			return err
		}
		reply(c, handle+1, uint64(0))
		return nil
	}
	return m
}

// verb is one of the older commands, which INVOKE_WRITE wraps.
type verb struct {
	name    string
	run     func(*Kernel, *command) error
	in, out int
	// private is how many leading bytes of the request are the caller's own.
	private int
}

const probeVerb = 1

var verbs = map[uint64]verb{
	probeVerb: {"probe", func(*Kernel, *command) error { return syscall.EOPNOTSUPP }, 8, 176, 8},
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE: {"query device", (*Kernel).queryDevice, 8, 184, 0},

	abi.IB_USER_VERBS_CMD_ALLOC_PD:            {"create PD", (*Kernel).allocPD, 8, 4, 8},
	abi.IB_USER_VERBS_CMD_CREATE_AH:           {"create AH", (*Kernel).createAH, 56, 4, 16},
	abi.IB_USER_VERBS_CMD_REG_MR:              {"register", (*Kernel).register, 40, 12, 16},
	abi.IB_USER_VERBS_CMD_ALLOC_MW:            {"create MW", (*Kernel).allocMW, 16, 8, 8},
	abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: {"create channel", (*Kernel).createChannel, 8, 4, 8},
	abi.IB_USER_VERBS_CMD_RESIZE_CQ:           {"resize CQ", (*Kernel).resizeCQ, 16, 8, 8},
	abi.IB_USER_VERBS_CMD_QUERY_QP:            {"query QP", (*Kernel).queryQP, 16, 128, 8},
	abi.IB_USER_VERBS_CMD_MODIFY_QP:           {"modify QP", (*Kernel).modifyQP, 112, 0, 0},
	abi.IB_USER_VERBS_CMD_ATTACH_MCAST:        {"attach", (*Kernel).attach, 24, 0, 0},
	abi.IB_USER_VERBS_CMD_DETACH_MCAST:        {"detach", (*Kernel).detach, 24, 0, 0},
	abi.IB_USER_VERBS_CMD_MODIFY_SRQ:          {"modify SRQ", (*Kernel).modifySRQ, 16, 0, 0},
	abi.IB_USER_VERBS_CMD_QUERY_SRQ:           {"query SRQ", (*Kernel).querySRQ, 16, 16, 8},
}

// unwrap finds the verb within an INVOKE_WRITE.
func (c *command) unwrap() (func(*Kernel, *command) error, error) {
	number := c.value(abi.UVERBS_ATTR_WRITE_CMD)
	v, ok := verbs[number]
	if !ok {
		c.Name = fmt.Sprintf("verb %#x", number)
		return nil, refuse(syscall.EOPNOTSUPP, "there is no %s", c.Name)
	}
	c.Name = v.name
	c.hide(abi.UVERBS_ATTR_CORE_IN, 0, v.private)
	if len(c.bytes(abi.UVERBS_ATTR_CORE_IN)) < v.in || len(c.bytes(abi.UVERBS_ATTR_CORE_OUT)) < v.out {
		return nil, refuse(syscall.ENOSPC, "%s takes %d bytes and gives %d", v.name, v.in, v.out)
	}
	return v.run, nil
}

func request[T any](c *command) T { return decode[T](c.bytes(abi.UVERBS_ATTR_CORE_IN)) }

func respond[T any](c *command, v T) { reply(c, abi.UVERBS_ATTR_CORE_OUT, v) }
