package nft

import (
	"strings"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Health reads the table's counters and notes.
func (k *Kernel) Health() (h firewall.Health, err error) {
	k.mu.Lock()
	forwards := k.rules != nil && k.forwards()
	if k.rules != nil {
		h.Losses, h.DockerGap = k.losses(), k.dockerGap()
	}
	if k.rules != nil && k.lacks[featureNAT] {
		h.Stopped = k.rules.Forwarded()
	}
	k.mu.Unlock()

	k.reading.Lock()
	defer k.reading.Unlock()
	if forwards {
		// A caller's first packet is noted for the moment that it takes to get through.
		if first := k.reader.stopped(); len(first.TCP)+len(first.UDP) > 0 {
			time.Sleep(time.Millisecond)
			again := k.reader.stopped()
			h.Stopped = api.PortSet{TCP: first.TCP.Intersect(again.TCP), UDP: first.UDP.Intersect(again.UDP)}
		}
	}
	h.Opened = k.reader.portsIn(setOpened)
	h.Drops, h.Unlimited, err = k.reader.counters()
	return h, err
}

func (l *link) counters() (drops, unlimited map[string]uint64, err error) {
	objects, err := l.conn.GetObjects(table())
	if err != nil {
		return nil, nil, Explain(err)
	}
	drops, unlimited = map[string]uint64{}, map[string]uint64{}
	for _, o := range objects {
		c, ok := o.(*nftables.CounterObj)
		if !ok {
			continue
		}
		if name, ok := strings.CutPrefix(c.Name, dropsPrefix); ok {
			drops[name] = c.Packets
		} else if name, ok := strings.CutPrefix(c.Name, unlimitedPrefix); ok {
			unlimited[name] = c.Packets
		}
	}
	return drops, unlimited, nil
}
