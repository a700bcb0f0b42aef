package addresses

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	routing "github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// serviceLink is where kube-proxy's IPVS mode puts the address of every Service.
const serviceLink = "kube-ipvs0"

// Offsets in struct rtmsg.
const (
	routeLength = 1
	routeTable  = 4
	routeType   = 7
)

// Watcher follows the local routes of the network namespace in which it was opened.
type Watcher struct {
	// Routes are read without the library, which would fetch every table: a router has a million.
	dump, notices *netlink.Conn
	routes        *routing.Handle
}

// Watch opens a Watcher.
func Watch() (*Watcher, error) {
	w := &Watcher{}
	var err [3]error
	w.notices, err[0] = netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE})
	w.dump, err[1] = netlink.Dial(unix.NETLINK_ROUTE, nil)
	w.routes, err[2] = routing.NewHandle(unix.NETLINK_ROUTE)
	if err := errors.Join(err[:]...); err != nil {
		return nil, fmt.Errorf("reading the host's addresses: %w", err)
	}
	_ = w.dump.SetOption(netlink.GetStrictCheck, true) // without it the kernel sends more, and Read filters
	return w, nil
}

// Stop ends Await, now and for good.
func (w *Watcher) Stop() { _ = w.notices.Close() }

// Close releases the Watcher.
func (w *Watcher) Close() {
	w.Stop()
	_ = w.dump.Close()
	w.routes.Close()
}

func isLocal(m netlink.Message) bool {
	return len(m.Data) >= unix.SizeofRtMsg && m.Data[routeTable] == unix.RT_TABLE_LOCAL && m.Data[routeType] == unix.RTN_LOCAL
}

// Await returns true once the addresses may have changed, and false after Stop.
func (w *Watcher) Await() bool {
	for {
		messages, err := w.notices.Receive()
		if err != nil {
			return errors.Is(err, unix.ENOBUFS)
		}
		if slices.ContainsFunc(messages, isLocal) {
			return true
		}
	}
}

// Read returns the addresses as they are now, in order.
func (w *Watcher) Read() (Host, error) {
	var services uint32
	if link, err := w.routes.LinkByName(serviceLink); err == nil {
		services = uint32(link.Attrs().Index)
	}
	own := map[netip.Prefix]bool{}
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		routes, err := w.dump.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.RTM_GETROUTE, Flags: netlink.Request | netlink.Dump},
			Data:   []byte{0: family, routeTable: unix.RT_TABLE_LOCAL, routeType: unix.RTN_LOCAL, unix.SizeofRtMsg - 1: 0},
		})
		if err != nil && !errors.Is(err, unix.ENOENT) { // a new namespace has no such table
			return Host{}, fmt.Errorf("reading the host's addresses: %w", err)
		}
		for _, route := range routes {
			if isLocal(route) {
				// A Service's external address may be one that the host has anyway.
				network, link := parseRoute(route.Data)
				own[network] = own[network] || link != services
			}
		}
	}
	var h Host
	for _, network := range slices.SortedFunc(maps.Keys(own), netip.Prefix.Compare) {
		if own[network] {
			h.Own = append(h.Own, network)
		} else {
			h.Services = append(h.Services, network)
		}
	}
	return h, nil
}

func parseRoute(data []byte) (network netip.Prefix, link uint32) {
	address := netip.IPv4Unspecified() // a default route names none
	if data[0] == unix.AF_INET6 {
		address = netip.IPv6Unspecified()
	}
	attributes, err := netlink.NewAttributeDecoder(data[unix.SizeofRtMsg:])
	for err == nil && attributes.Next() {
		switch attributes.Type() {
		case unix.RTA_DST:
			address, _ = netip.AddrFromSlice(attributes.Bytes())
		case unix.RTA_OIF:
			link = attributes.Uint32()
		}
	}
	return netip.PrefixFrom(address, int(data[routeLength])), link
}

// LinkTo returns the index of the interface by which the host reaches an address, or 0.
func (w *Watcher) LinkTo(a netip.Addr) int {
	if routes, err := w.routes.RouteGet(a.AsSlice()); err == nil && len(routes) > 0 {
		return routes[0].LinkIndex
	}
	return 0
}
