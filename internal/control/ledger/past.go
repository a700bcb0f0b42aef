package ledger

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/berth/berth/api"
)

// The past is what `berth history` shows of things that have ended. It is stored
// in volumes: records that each hold many entries of one kind and owner, since
// etcd's cost is mostly per key. These are a volume's fields.
const (
	volumeOwner protowire.Number = iota + 1
	volumeKind
	volumeNewest
	volumeEntry // a packed claim, or the JSON of an api.HistoryEntry
)

// maxVolume is the size at which a volume is full. The past is trimmed by whole volumes.
const maxVolume = 16 << 10

// shelfID says whose volumes they are. Each kind has its own shelf, so that an admin's claims push out no bans.
type shelfID struct {
	owner string
	kind  api.HistoryKind
}

// volume never changes.
type volume struct {
	shelfID
	name, data string
	// newest is when its last entry ended, in Unix nanoseconds.
	newest int64
}

type shelf struct {
	volumes []*volume // by name, which is oldest first
	bytes   int64
}

// past is the part of the State that holds the volumes.
type past struct {
	volumes map[string]*volume
	shelves map[shelfID]*shelf
	bytes   int64
	// waiting is the size of the entries that releases still carry.
	waiting int64
	// cuts has, by owner, the end of the latest entry that was dropped for lack of room.
	cuts versioned[map[string]time.Time]
}

// pastCutsKey holds the cuts. It is rewritten whenever volumes of claims are made or any are dropped, so that no two servers do that at once.
func pastCutsKey() Key { return Key{KindPast, "cuts"} }

func (v *volume) entries(yield func(string) bool) {
	damaged := false // what can be read of a damaged volume is still shown
	for f := (fields{rest: v.data, damaged: &damaged}); f.next(); {
		if f.number == volumeEntry && !yield(f.text) {
			return
		}
	}
}

func (s *State) applyPast(r Record) (err error) {
	p := &s.past
	if r.Key == pastCutsKey() {
		p.cuts.revision = r.liveRevision()
		p.cuts.value, err = decodeOrZero[map[string]time.Time](r)
		return err
	}
	place := func(sh *shelf) int {
		i, _ := slices.BinarySearchFunc(sh.volumes, r.Name, func(v *volume, name string) int { return cmp.Compare(v.name, name) })
		return i
	}
	if old := p.volumes[r.Name]; old != nil {
		sh := p.shelves[old.shelfID]
		if i := place(sh); i == 0 {
			sh.volumes[0], sh.volumes = nil, sh.volumes[1:]
		} else {
			sh.volumes = slices.Delete(sh.volumes, i, i+1)
		}
		sh.bytes, p.bytes = sh.bytes-cost(old.data), p.bytes-cost(old.data)
		if delete(p.volumes, r.Name); len(sh.volumes) == 0 {
			delete(p.shelves, old.shelfID)
		}
	}
	if r.Deleted {
		return nil
	}
	v, damaged := &volume{name: r.Name, data: string(r.Value)}, false
	for f := (fields{rest: v.data, damaged: &damaged}); f.next() && f.number != volumeEntry; {
		switch f.number {
		case volumeOwner:
			v.owner = f.text
		case volumeKind:
			v.kind = api.HistoryKind(f.text)
		case volumeNewest:
			v.newest = f.value
		}
	}
	sh := cmp.Or(p.shelves[v.shelfID], &shelf{})
	sh.volumes = slices.Insert(sh.volumes, place(sh), v)
	sh.bytes, p.bytes = sh.bytes+cost(v.data), p.bytes+cost(v.data)
	p.volumes[r.Name], p.shelves[v.shelfID] = v, sh
	return nil
}

// PastBytes is about how much of the store the history takes.
func (s *State) PastBytes() int64 { return s.past.bytes + s.past.waiting }

// binder gathers entries into the volumes of one transaction.
type binder struct {
	pages map[shelfID][]page
	bytes int
}

type page struct {
	ended int64
	data  string
}

func (b *binder) add(id shelfID, ended int64, data string) {
	if b.pages == nil {
		b.pages = map[shelfID][]page{}
	}
	b.pages[id], b.bytes = append(b.pages[id], page{ended, data}), b.bytes+len(data)
}

// bind writes the volumes. A name sorts by time, and is made unique by the content.
func (b *binder) bind(txn *Txn) {
	for id, pages := range b.pages {
		slices.SortFunc(pages, func(a, b page) int { return cmp.Compare(a.ended, b.ended) })
		var body packer
		for i, p := range pages {
			if body = body.text(volumeEntry, p.data); len(body) < maxVolume && i+1 < len(pages) {
				continue
			}
			data := append(packer(nil).text(volumeOwner, id.owner).text(volumeKind, string(id.kind)).number(volumeNewest, p.ended), body...)
			txn.put(Key{KindPast, fmt.Sprintf("%016x%.8x", p.ended, sha256.Sum256(data))}, data)
			body = body[:0]
		}
	}
}

// Retention says how much of the past is kept.
type Retention struct {
	For time.Duration
	// Bytes is for all owners. The entries of one kind and owner may take a quarter.
	Bytes int64
}

// TrimPast returns a transaction that drops some volumes that are too old, or for which there is no room.
func (s *State) TrimPast(keep Retention, now time.Time) (txn Txn) {
	const most = 1000
	horizon, total, cuts := now.Add(-keep.For), s.past.bytes, map[string]time.Time{}
	maps.Copy(cuts, s.past.cuts.value)
	drop := func(sh *shelf) {
		v := sh.volumes[0]
		txn.delete(Key{KindPast, v.name})
		sh.volumes, sh.bytes, total = sh.volumes[1:], sh.bytes-cost(v.data), total-cost(v.data)
		if ended := time.Unix(0, v.newest).UTC(); ended.After(cuts[v.owner]) {
			cuts[v.owner] = ended
		}
	}
	left := make([]shelf, 0, len(s.past.shelves))
	for _, stored := range s.past.shelves {
		sh := *stored
		for len(sh.volumes) > 0 && len(txn.Writes) < most && (sh.volumes[0].newest < horizon.UnixNano() || sh.bytes > keep.Bytes/4) {
			drop(&sh)
		}
		left = append(left, sh)
	}
	// The largest gives way, so nobody loses an entry to an owner that has as much.
	for total > keep.Bytes && len(txn.Writes) < most {
		largest := &left[0]
		for i := range left {
			if left[i].bytes > largest.bytes {
				largest = &left[i]
			}
		}
		drop(largest)
	}
	if len(txn.Writes) > 0 {
		maps.DeleteFunc(cuts, func(_ string, ended time.Time) bool { return ended.Before(horizon) })
		s.rewriteCuts(&txn, cuts)
	}
	return txn
}

func (s *State) rewriteCuts(txn *Txn, cuts map[string]time.Time) {
	txn.require(pastCutsKey(), s.past.cuts.revision)
	txn.put(pastCutsKey(), encode(cuts))
}
