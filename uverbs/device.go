package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// Device is an open RDMA device. It owns every object created on it.
type Device struct {
	name     string
	node     *sys.Device
	index    *uint32 // netlink's, if it listed the device
	provider provider.Context
	caps     *provider.Capabilities
	attr     DeviceAttr

	async   *sys.EventFile
	events  chan Event
	watcher sync.WaitGroup
	done    chan struct{}
	// watches holds the *qpWatch of each running QP that has one. The watcher has yet to look at those in unchecked.
	watches   sync.Map
	unchecked []*qpWatch

	// windows holds each *MW of type 2, by its key without the variant, since a QP of any PD can revoke one.
	windows sync.Map
	// hadWindows is set once a window has been created.
	hadWindows atomic.Bool
	orphans    orphans

	// life is held for reading by every control operation, and for writing to end the device.
	life   sync.RWMutex
	ended  error
	lastID atomic.Uint64

	// portEvents counts the events that say that a port has changed.
	portEvents atomic.Uint64
	ports      []portCache // from port 1
	gidTables  ttlCache[int, []GID]
	gidEntries ttlCache[[2]int, GID] // by port and index
	maxInline  sync.Map              // from inlineKey to int

	mu      sync.Mutex
	objects map[uint64]*object
}

// Open opens the named device, or with "" the first that has an active port and can be opened.
// If this process can use no device, the error matches [ErrNoRDMA].
func Open(deviceName string) (*Device, error) {
	d, err := openNamed(deviceName)
	return d, fail("open", cmp.Or(deviceName, "a device"), err)
}

func openNamed(deviceName string) (*Device, error) {
	if deviceName == "" {
		return openFirst(func(d *Device) error { _, err := d.activePort(); return err })
	}
	if fake, ok := sys.FindFake(deviceName); ok {
		return openFake(deviceName, fake)
	}
	infos, err := presentDevices()
	if err != nil {
		return nil, err
	}
	var names []string
	for i := range infos {
		if infos[i].Name == deviceName {
			d, err := open(&infos[i])
			if err = explainRemoval(&infos[i], err); sys.IsUnavailable(err) {
				err = sys.NoRDMA(err)
			}
			return d, err
		}
		names = append(names, infos[i].Name)
	}
	return nil, fmt.Errorf("%w; name one of those present: %s", ErrNoDevice, strings.Join(names, ", "))
}

// explainRemoval replaces the error from opening a device that was removed after it was listed.
// That error may be any errno, because the kernel removes a device's parts one by one.
func explainRemoval(info *DeviceInfo, err error) error {
	if err == nil {
		return nil
	}
	same := func(now DeviceInfo) bool {
		return now.Name == info.Name && (now.index == nil || info.index == nil || *now.index == *info.index)
	}
	if infos, listErr := listDevices(false); listErr != nil || slices.ContainsFunc(infos, same) {
		return err
	}
	return errs.Explain(ErrNoDevice, "%w while it was being opened", ErrRemoved)
}

// openFirst returns the first device that opens and passes check. Otherwise it says what is wrong with each.
func openFirst(check func(*Device) error) (*Device, error) {
	infos, err := presentDevices()
	if err != nil {
		return nil, err
	}
	var causes []error
	var lines []string
	unavailable := true
	for i := range infos {
		d, err := open(&infos[i])
		unavailable = unavailable && sys.IsUnavailable(err)
		if err == nil {
			if err = check(d); err == nil {
				return d, nil
			}
			_ = d.Close() // It holds nothing yet.
		}
		if sys.IsShortage(err) { // This device might have passed, so do not fall back to another.
			return nil, fmt.Errorf("%s: %w", infos[i].Name, err)
		}
		err = explainRemoval(&infos[i], err)
		causes = append(causes, err)
		lines = append(lines, fmt.Sprintf("%s: %v", infos[i].Name, err))
	}
	if unavailable {
		causes = append(causes, ErrNoRDMA)
	}
	return nil, errs.Match(errors.New(strings.Join(lines, ". ")), causes...)
}

func presentDevices() ([]DeviceInfo, error) {
	infos, err := listDevices(false)
	if err == nil && len(infos) == 0 {
		err = sys.ErrNoDevices
	}
	return infos, err
}

func open(info *DeviceInfo) (*Device, error) {
	driver, err := info.provider()
	if err != nil {
		return nil, err
	}
	node, err := sys.OpenDevice(info.DevicePath, info.number, info.driver)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w; give this user read and write access to the node, "+
			"as rdma-core's udev rules do, and in a container allow the device", err)
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w; in a container, pass the node in: --device %s", err, info.DevicePath)
	case err != nil:
		return nil, err
	}
	gone, err := newRemovalCheck(info)
	if err != nil {
		_ = node.Close()
		return nil, err
	}
	d, err := start(info, node, driver, gone)
	switch {
	case err == nil:
		_, _ = d.Port(1) // This fills the cache. If it fails, the port's first user queries it again.
	case linkloss.Fatal(info.Name, info.index, 1) != nil: // The error looks like a shortage then.
		err = sys.ErrFatal
	}
	return d, err
}

func openFake(deviceName string, fake sys.Fake) (*Device, error) {
	info := &DeviceInfo{Name: deviceName, DevicePath: deviceName, driver: fake.Driver, abi: fake.ABI}
	driver, err := info.provider()
	if err != nil {
		return nil, err
	}
	kernel, err := fake.Open()
	if err != nil {
		return nil, err
	}
	return start(info, sys.NewDevice(kernel, fake.Driver), driver, neverRemoved)
}

// start makes a Device of an open node. It owns node and gone, even if it fails.
func start(info *DeviceInfo, node *sys.Device, driver provider.Driver, gone removalCheck) (*Device, error) {
	d := &Device{
		name: info.Name, node: node, index: info.index,
		events: make(chan Event, eventBacklog), done: make(chan struct{}),
		objects: map[uint64]*object{},
	}
	var err error
	if d.provider, err = driver.Open(node); err == nil {
		if d.async, err = command.NewAsyncFile(node); err != nil {
			d.provider.Release()
		}
	}
	if err != nil {
		_, _ = node.Close(), gone.close()
		return nil, explainQuota(explainMemlock(err, 0), "hca_handle or hca_object")
	}
	d.caps = d.provider.Capabilities()
	d.attr = newDeviceAttr(d.caps)
	d.ports = make([]portCache, d.attr.Ports)
	// This goroutine also keeps the device and its objects reachable until Close, so that the
	// collector never frees memory that the device can reach.
	d.watcher.Go(func() { d.watch(gone) })
	return d, nil
}

// provider returns the provider that drives the device.
func (info *DeviceInfo) provider() (provider.Driver, error) {
	driver, ok := drivers[info.driver]
	switch {
	case info.DevicePath == "" && (ok || !uverbsLoaded()):
		return driver, errs.Unsupported("the device has no uverbs node; run modprobe ib_uverbs")
	case !ok:
		var have []string
		for _, id := range slices.Sorted(maps.Keys(drivers)) {
			have = append(have, driverNames[id])
		}
		return driver, errs.Unsupported("there is no provider for its driver (%s); use a device driven by one of %s",
			cmp.Or(info.Driver, driverNames[abi.RDMA_DRIVER_UNKNOWN]), strings.Join(have, ", "))
	case info.abi < driver.MinABI || info.abi > driver.MaxABI:
		return driver, errs.Unsupported("its driver, %s, has ABI version %d, and the provider speaks %d to %d",
			info.Driver, info.abi, driver.MinABI, driver.MaxABI)
	}
	return driver, nil
}

// Name returns the name that the device had when it was opened.
func (d *Device) Name() string { return cmp.Or(orZero(d).name, "no device") }

func (d *Device) String() string { return d.Name() }

// Close closes every object on the device, wakes whatever waits on them, and closes the device.
func (d *Device) Close() error {
	if !d.ok() {
		return nil
	}
	err := d.end(ErrClosed)
	d.watcher.Wait()
	return fail("close", d, err)
}

// Done returns a channel that is closed once the device has been closed or removed. A removed
// device's objects are closed too, so that the kernel can finish removing it.
func (d *Device) Done() <-chan struct{} {
	if !d.ok() {
		done := make(chan struct{})
		close(done)
		return done
	}
	return d.done
}

func (d *Device) ok() bool { return d != nil && d.node != nil }

// Err returns nil until Done is closed, and then an error that matches ErrClosed or ErrRemoved.
func (d *Device) Err() error {
	if !d.ok() {
		return errNotCreated
	}
	select {
	case <-d.done:
		return fail("device", d, d.ended)
	default:
		return nil
	}
}

// enter begins a control operation. If it succeeds, the device stays open until leave. It does not nest.
func (d *Device) enter() error {
	d.life.RLock()
	if err := d.ended; err != nil {
		d.life.RUnlock()
		return err
	}
	return nil
}

func (d *Device) leave() { d.life.RUnlock() }

// query runs a control operation that has a result, and names it in any error.
func query[T any](d *Device, op string, f func() (T, error)) (result T, err error) {
	if !d.ok() {
		return result, errNotCreated
	}
	if err = d.enter(); err == nil {
		defer d.leave()
		result, err = f()
	}
	return result, fail(op, d, err)
}

// end destroys everything. Later calls fail with cause.
func (d *Device) end(cause error) error {
	d.life.Lock()
	defer d.life.Unlock()
	if d.ended != nil {
		return nil
	}
	d.ended = cause
	d.mu.Lock()
	objects := slices.SortedFunc(maps.Values(d.objects), func(a, b *object) int { return cmp.Compare(a.kind, b.kind) })
	clear(d.objects)
	d.mu.Unlock()
	var err error
	for _, o := range objects {
		if failure := o.self.destroy(teardown{cause: cause, final: true}); failure != nil && err == nil {
			err = fmt.Errorf("%s: %w", o.self, failure)
		}
	}
	d.provider.Release()
	err = cmp.Or(err, d.async.Close(), d.node.Close())
	close(d.done)
	return err
}
