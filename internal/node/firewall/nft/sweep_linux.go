package nft

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
	"github.com/berth/berth/internal/wait"
)

// swept is a Kernel as its sweeper sees it.
type swept struct{ *Kernel }

func (k *Kernel) startSweeper() (stop func(), err error) {
	s, err := flows.NewSweeper(swept{k}, &k.cuts, k.wake, k.log)
	if err != nil {
		return nil, err
	}
	return background(s.Run), nil
}

func (k swept) TakeDue() (due flows.Sweep, ok bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.rules == nil || k.broken {
		return due, false
	}
	due, k.due = k.due, flows.Sweep{}
	return due, true
}

func (k swept) Retry(failed flows.Sweep) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.due.Retry(failed)
	wait.Wake(k.wake)
}

func (k swept) Read(read func(*firewall.Rules)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	read(k.rules)
}

func (k swept) Cut(cuts []flows.Flow) error {
	return k.transact(func(tx *transaction) { tx.cut(cuts) })
}

func (k swept) Uncut(cuts []flows.Flow) error {
	return k.transact(func(tx *transaction) { tx.uncut(cuts) })
}

func (k swept) transact(fill func(*transaction)) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.writer.transact(fill)
}

func (k swept) Host() flows.Host {
	k.reading.Lock()
	opened := k.reader.portsIn(setOpened)
	k.reading.Unlock()
	links := map[netip.Addr]int{}
	linkTo := func(a netip.Addr) int {
		if _, known := links[a]; !known {
			links[a] = k.routes.LinkTo(a)
		}
		return links[a]
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	host := flows.Host{Host: k.host, Former: k.former, Ephemeral: k.ephemeral, Opened: opened, LinkTo: linkTo}
	if slices.ContainsFunc(slices.Collect(maps.Values(k.rules.Sources)), func(s api.NamedSource) bool { return s.Interface != "" }) {
		names := map[int]string{}
		host.InterfaceTo = func(a netip.Addr) string {
			index := linkTo(a)
			if _, known := names[index]; !known {
				link, _ := net.InterfaceByIndex(index) // none leads there
				names[index] = cmp.Or(link, &net.Interface{}).Name
			}
			return names[index]
		}
	}
	return host
}

// Calling turns early refusals on: the rules note the ports of later calls themselves.
func (k swept) Calling(ports []uint16) {
	k.change(func() error {
		private := privateSpans(k.rules)
		if len(private) == 0 || k.due.HasNewRanges() {
			return nil
		}
		var els []nftables.SetElement
		for _, port := range ports {
			if boundsOf(private).Contains(api.HostPort(port)) {
				els = append(els, nftables.SetElement{Key: portBytes(port)[:2]})
			}
		}
		// Adding one that is there would leave its timeout as it is.
		err := k.writer.transact(func(tx *transaction) {
			tx.add(setCalling, els)
			tx.remove(setCalling, els)
			tx.add(setCalling, els)
		})
		if err != nil {
			return err
		}
		k.early = true
		return k.increment(update{reshapes: true})
	})
}
