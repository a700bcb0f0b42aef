package nft

import (
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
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
	signal(k.wake)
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
