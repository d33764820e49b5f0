//go:build linux

package fakedev

import (
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

type kind uint8

const (
	kindPD kind = iota
	kindMR
	kindMW
	kindAH
	kindCQ
	kindSRQ
	kindQP
	kindUAR
)

func (k kind) String() string {
	return [...]string{"PD", "MR", "MW", "AH", "CQ", "SRQ", "QP", "UAR"}[k]
}

// header is what all objects have. Each kind is numbered apart, so that two programs that make
// their QPs alike give them the same handles, whatever else they make.
type header struct {
	k       *Kernel
	kind    kind
	serial  uint32
	parents []*header
	users   int
	areas   []*area
}

func (h *header) base() *header  { return h }
func (h *header) handle() uint32 { return uint32(h.kind)<<24 | h.serial }

// String names the object by its kind and its place in the order of creation, from 1.
func (h *header) String() string { return fmt.Sprintf("%s %d", h.kind, h.serial) }

type object interface{ base() *header }

func (k *Kernel) newHeader(of kind, parents ...*header) header {
	return header{k: k, kind: of, serial: k.serials[of] + 1, parents: parents}
}

// add makes an object live, and returns its handle.
func (k *Kernel) add(o object) uint32 {
	h := o.base()
	k.serials[h.kind] = h.serial
	k.objects[h.handle()] = o
	for _, parent := range h.parents {
		parent.users++
	}
	return h.handle()
}

func (k *Kernel) destroy(o object) error {
	h := o.base()
	if h.users > 0 {
		return refuse(syscall.EBUSY, "%s is in use", h)
	}
	for _, parent := range h.parents {
		parent.users--
	}
	for _, a := range h.areas {
		k.free(a)
	}
	delete(k.objects, h.handle())
	switch o := o.(type) {
	case *QP:
		delete(k.QPs, o.Number)
	case *CQ:
		delete(k.CQs, o.Number)
	case *SRQ:
		delete(k.SRQs, o.Number)
	case *AH:
		delete(k.AHs, o.Number)
	case *Region:
		delete(k.Regions, o.Key)
	case *uar:
		delete(k.uars, o.page)
	}
	return nil
}

func find[T object](k *Kernel, handle uint32) (T, error) {
	o, ok := k.objects[handle].(T)
	if !ok {
		return o, refuse(syscall.EINVAL, "%#x is no handle of a %T", handle, o)
	}
	return o, nil
}

func named[T object](k *Kernel, c *command, id uint16) (T, error) {
	return find[T](k, uint32(c.value(id)))
}

// vectors is how many completion vectors every model has.
const vectors = 4

func (k *Kernel) getContext(c *command) error {
	if err := k.Model.getContext(k, c); err != nil {
		return err
	}
	const optionalAccessFlags = 1
	reply(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(vectors))
	reply(c, attrCoreSupport, uint64(optionalAccessFlags))
	k.hasContext = true
	return nil
}

func (k *Kernel) queryDevice(c *command) error {
	var resp abi.ExQueryDeviceResp
	k.Model.queryDevice(c, &resp)
	resp.ResponseLength = uint32(min(len(abi.Bytes(&resp)), len(c.bytes(abi.UVERBS_ATTR_CORE_OUT))))
	resp.DeviceCapFlagsEx = uint64(resp.Base.DeviceCapFlags)
	resp.Base.PhysPortCnt = 1
	respond(c, resp)
	return nil
}

func checkPort(number uint64) error {
	if number != 1 {
		return refuse(syscall.EINVAL, "there is no port %d", number)
	}
	return nil
}

func (k *Kernel) queryPort(c *command) error {
	if err := checkPort(c.value(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM)); err != nil {
		return err
	}
	port := k.Model.port()
	port.State, port.PhysState, port.MaxVLNum = abi.IB_PORT_ACTIVE, abi.IB_PORT_PHYS_STATE_LINK_UP, 1
	port.ActiveWidth, port.ActiveSpeed, port.MaxMTU, port.ActiveMTU = abi.IB_WIDTH_4X, abi.IB_SPEED_EDR, abi.IB_MTU_4096, abi.IB_MTU_4096
	reply(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortRespEx{LegacyResp: port})
	return nil
}

func (k *Kernel) queryGID(c *command) error {
	if err := checkPort(c.value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT)); err != nil {
		return err
	}
	index, gids := c.value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX), k.Model.gids()
	switch {
	case index >= uint64(k.Model.port().GIDTblLen):
		return refuse(syscall.EINVAL, "GID %d is beyond the table", index)
	case index >= uint64(len(gids)):
		return sys.ENODATA
	}
	reply(c, abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, gids[index])
	return nil
}

func (k *Kernel) queryGIDs(c *command) error {
	room, gids := c.bytes(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES), k.Model.gids()
	size := int(c.value(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE))
	if size <= 0 || len(room)%size != 0 || len(room)/size < len(gids) {
		return refuse(syscall.EINVAL, "%d GIDs of %d bytes do not fit %d", len(gids), size, len(room))
	}
	for i := range gids {
		copy(room[i*size:][:size], abi.Bytes(&gids[i]))
	}
	reply(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(len(gids)))
	return nil
}

func (k *Kernel) createEventFile(c *command) error {
	if k.async != nil {
		return refuse(syscall.EOPNOTSUPP, "only one event file is modelled")
	}
	fd, events, err := k.process.NewEventFile()
	if err == nil {
		k.async, c.args[abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE].wire.Data = events, uint64(fd)
	}
	return err
}

func (k *Kernel) createChannel(c *command) error {
	fd, events, err := k.process.NewEventFile()
	if err != nil {
		return err
	}
	if old := k.channels[fd]; old != nil { // The program has closed it, since the number is free again.
		_ = old.Close()
	}
	k.channels[fd] = events
	respond(c, abi.CreateCompChannelResp{FD: fd})
	return nil
}

// PD is a protection domain.
type PD struct{ header }

func (k *Kernel) allocPD(c *command) error {
	pd := &PD{k.newHeader(kindPD)}
	k.Model.allocPD(c, pd)
	respond(c, abi.AllocPDResp{PDHandle: k.add(pd)})
	return nil
}

// Region is a memory region, or a window as it was made: binding one is an engine's business.
type Region struct {
	header
	PD *PD
	// Key is both the local and the remote key.
	Key          uint32
	IOVA, Length uint64
	Access       uint32
	// Bytes is nil for a dma-buf or a window.
	Bytes []byte
	// WindowType is zero for a region.
	WindowType uint8
}

// Slice returns the memory that a request names, or nil if that is not all within the region.
func (r *Region) Slice(addr uint64, length uint32) []byte {
	offset := addr - r.IOVA
	if addr < r.IOVA || offset > uint64(len(r.Bytes)) || uint64(length) > uint64(len(r.Bytes))-offset {
		return nil
	}
	return r.Bytes[offset:][:length]
}

func (k *Kernel) newRegion(of kind, pdHandle uint32) (*Region, error) {
	pd, err := find[*PD](k, pdHandle)
	if err != nil {
		return nil, err
	}
	r := &Region{header: k.newHeader(of, &pd.header), PD: pd}
	// EFA's keys have 24 bits. The low byte is the part that binding a window changes.
	r.Key = (0x8000+r.serial*2+uint32(of-kindMR))<<8&(1<<24-1) | 0xfa
	return r, nil
}

func (k *Kernel) addRegion(r *Region) (handle uint32) {
	k.Regions[r.Key] = r
	return k.add(r)
}

func (k *Kernel) register(c *command) error {
	cmd := request[abi.RegMR](c)
	r, err := k.newRegion(kindMR, cmd.PDHandle)
	if err != nil {
		return err
	}
	r.IOVA, r.Length, r.Access = cmd.HCAVA, cmd.Length, cmd.AccessFlags
	if r.Bytes, err = k.pin("the region", cmd.Start, int(cmd.Length), 1); err != nil {
		return err
	}
	respond(c, abi.RegMRResp{MRHandle: k.addRegion(r), LKey: r.Key, RKey: r.Key})
	return nil
}

// registerDMABuf takes any fd for a dma-buf.
func (k *Kernel) registerDMABuf(c *command) error {
	r, err := k.newRegion(kindMR, uint32(c.value(abi.UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)))
	if err != nil {
		return err
	}
	r.IOVA, r.Length = c.value(abi.UVERBS_ATTR_REG_DMABUF_MR_IOVA), c.value(abi.UVERBS_ATTR_REG_DMABUF_MR_LENGTH)
	r.Access = uint32(c.value(abi.UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS))
	c.args[abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE].wire.Data = uint64(k.addRegion(r))
	reply(c, abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, r.Key)
	reply(c, abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, r.Key)
	return nil
}

func (k *Kernel) allocMW(c *command) error {
	cmd := request[abi.AllocMW](c)
	r, err := k.newRegion(kindMW, cmd.PDHandle)
	if err != nil {
		return err
	}
	if err := k.Model.allocMW(c); err != nil {
		return err
	}
	r.WindowType = cmd.MWType
	respond(c, abi.AllocMWResp{MWHandle: k.addRegion(r), RKey: r.Key})
	return nil
}

// AH is an address handle that the kernel knows of. On InfiniBand, mlx5 needs none.
type AH struct {
	header
	// Number is what an EFA request names it by.
	Number uint32
	Attr   abi.AHAttr
}

// checkAddress is the core's check of any address.
func (k *Kernel) checkAddress(port, global, gidIndex uint8) error {
	switch p := k.Model.port(); {
	case global == 0 && p.Flags&abi.IB_UVERBS_QPF_GRH_REQUIRED != 0:
		return refuse(syscall.EINVAL, "this port's addresses need a GID")
	case global != 0 && int(gidIndex) >= len(k.Model.gids()):
		return refuse(syscall.EINVAL, "there is no GID %d", gidIndex)
	}
	return checkPort(uint64(port))
}

func (k *Kernel) createAH(c *command) error {
	cmd := request[abi.CreateAH](c)
	pd, err := find[*PD](k, cmd.PDHandle)
	if err != nil {
		return err
	}
	if err := k.checkAddress(cmd.Attr.PortNum, cmd.Attr.IsGlobal, cmd.Attr.GRH.SGIDIndex); err != nil {
		return err
	}
	ah := &AH{header: k.newHeader(kindAH, &pd.header), Attr: cmd.Attr}
	ah.Number = (0x8170 + ah.serial) & 0xffff
	if err := k.Model.createAH(c, ah); err != nil {
		return err
	}
	k.AHs[ah.Number] = ah
	respond(c, abi.CreateAHResp{AHHandle: k.add(ah)})
	return nil
}
