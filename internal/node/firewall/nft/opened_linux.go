package nft

import (
	"cmp"
	"errors"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
)

// OpenByHand stops filtering some numbers for a time, in place of those that it
// opened before. It needs no agent, and one that runs lets it stand.
func OpenByHand(ports api.Spans, duration time.Duration) error {
	l, err := dial()
	if err != nil {
		return err
	}
	defer l.close()
	if installed, err := l.installed(); err != nil || !installed {
		return cmp.Or(err, errors.New("this host has no rules of Berth's, so Berth closes nothing"))
	}
	var els []nftables.SetElement
	for _, span := range ports {
		for port := span.First; port <= span.Last; port++ {
			els = append(els, nftables.SetElement{Key: portBytes(uint16(port))[:2], Expires: duration})
		}
	}
	return l.transact(func(tx *transaction) {
		tx.flushSet(setOpened)
		tx.reopen(els)
	})
}

// reopen adds ports to the set of opened ones, each for the time that it has left.
func (tx *transaction) reopen(ports []nftables.SetElement) {
	var els []nftables.SetElement
	for _, el := range ports {
		if el.Expires >= shortestTimeout {
			els = append(els, nftables.SetElement{Key: el.Key, Timeout: el.Expires})
		}
	}
	tx.add(setOpened, els)
}
