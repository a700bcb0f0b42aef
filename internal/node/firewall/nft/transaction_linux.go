package nft

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
)

// link is a lasting connection to nftables. Closing one makes the kernel wait
// for an RCU grace period, which is hundreds of times the cost of a change.
type link struct {
	conn   *nftables.Conn
	socket *netlink.Conn
}

func dial() (*link, error) {
	l := &link{}
	var err error
	l.conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		l.socket = socket
		// A transaction is one message, and all its acknowledgements queue up at once.
		return growBuffers(socket, 512<<20)
	}))
	if err != nil {
		return nil, Explain(err)
	}
	return l, nil
}

func (l *link) close() { _ = l.conn.CloseLasting() }

// growBuffers raises a socket's limits. It takes no memory until that is needed.
func growBuffers(socket *netlink.Conn, size int) error {
	return control(socket, func(fd int) error {
		for forced, capped := range map[int]int{unix.SO_SNDBUFFORCE: unix.SO_SNDBUF, unix.SO_RCVBUFFORCE: unix.SO_RCVBUF} {
			// In a user namespace only the capped option is allowed.
			if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
				if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, capped, size); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func control(socket syscall.Conn, f func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	err = raw.Control(func(fd uintptr) { inner = f(int(fd)) })
	return errors.Join(err, inner)
}

// installed reports whether the table exists.
func (l *link) installed() (bool, error) {
	tables, err := l.conn.ListTablesOfFamily(nftables.TableFamilyINet)
	if err != nil {
		return false, Explain(err)
	}
	return slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == firewall.TableName }), nil
}

func (l *link) elements(set string) ([]nftables.SetElement, error) {
	return l.conn.GetSetElements(setNamed(set))
}

// Explain adds the way out to an error, and keeps only the first line of the
// thousands that a refused transaction can bring.
func Explain(err error) error {
	cause, _, _ := strings.Cut(err.Error(), "\n")
	switch {
	case errors.Is(err, os.ErrPermission), strings.Contains(cause, unix.EPERM.Error()):
		return fmt.Errorf("the firewall needs root or CAP_NET_ADMIN: %w", os.ErrPermission)
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("this kernel lacks nftables, or its NAT, fib, connection tracking or its labels: %s", cause)
	}
	return fmt.Errorf("nftables: %s", cause)
}

// writer is the part of a connection that queues changes.
type writer interface {
	AddTable(*nftables.Table) *nftables.Table
	DelTable(*nftables.Table)
	AddChain(*nftables.Chain) *nftables.Chain
	FlushChain(*nftables.Chain)
	DelChain(*nftables.Chain)
	AddRule(*nftables.Rule) *nftables.Rule
	AddSet(*nftables.Set, []nftables.SetElement) error
	FlushSet(*nftables.Set)
	DelSet(*nftables.Set)
	SetAddElements(*nftables.Set, []nftables.SetElement) error
	SetDeleteElements(*nftables.Set, []nftables.SetElement) error
	AddObj(nftables.Obj) nftables.Obj
	DeleteObject(nftables.Obj)
}

func table() *nftables.Table {
	return &nftables.Table{Name: firewall.TableName, Family: nftables.TableFamilyINet}
}

func chainNamed(name string) *nftables.Chain { return &nftables.Chain{Table: table(), Name: name} }
func setNamed(name string) *nftables.Set     { return &nftables.Set{Table: table(), Name: name} }

// transaction collects changes that the kernel makes all at once, or not at all.
type transaction struct {
	conn writer
	sets uint32
	size int // elements and rules
	err  error
}

func (l *link) transact(fill func(*transaction)) error {
	tx := &transaction{conn: l.conn}
	fill(tx)
	return l.exchange(tx.size, func() error { return errors.Join(tx.err, l.conn.Flush()) })
}

// exchange runs a function that sends so many elements and rules, and reads the replies.
func (l *link) exchange(size int, send func() error) error {
	lift := l.limitReplies(3*time.Second + time.Duration(size)*time.Millisecond)
	err := send()
	lift()
	if err == nil {
		return nil
	}
	// Replies that were left unread would be taken for those of the next transaction.
	_ = control(l.socket, func(fd int) error {
		for {
			if _, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_DONTWAIT); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return nil
			}
		}
	})
	if err = Explain(err); errors.Is(err, os.ErrPermission) {
		// Reading takes the same privilege, so what is missing is the right to this table.
		if installed, _ := l.installed(); installed {
			return errors.New("another program owns the table inet " + firewall.TableName + "; stop it. To see which: nft list table inet " + firewall.TableName)
		}
	}
	return err
}

// limitReplies keeps the library from waiting, after a refusal, for replies that
// never come. It allows d for encoding, and d for reading. The time in between
// is the kernel's, and is long if that has to load modules.
func (l *link) limitReplies(d time.Duration) (lift func()) {
	set := make(chan struct{})
	timer := time.AfterFunc(d, func() {
		defer close(set)
		// The kernel does its work within the write, and this one waits for that to end.
		if raw, err := l.socket.SyscallConn(); err == nil {
			_ = raw.Write(func(uintptr) bool { return true })
		}
		_ = l.socket.SetReadDeadline(time.Now().Add(d))
	})
	return func() {
		if !timer.Stop() {
			<-set
			_ = l.socket.SetReadDeadline(time.Time{})
		}
	}
}

// deleteTable adds the table first, so that its absence is no error.
func (tx *transaction) deleteTable() {
	tx.conn.AddTable(table())
	tx.conn.DelTable(table())
}

func (tx *transaction) flushSet(name string) { tx.conn.FlushSet(setNamed(name)) }

func (tx *transaction) addSet(s nftables.Set) {
	tx.sets++
	s.Table, s.ID = table(), tx.sets
	tx.err = errors.Join(tx.err, tx.conn.AddSet(&s, nil))
}

func (tx *transaction) addChain(c chain) {
	declared := chainNamed(c.name)
	if c.hook != nil {
		declared.Type, declared.Hooknum, declared.Priority = c.hook.kind, c.hook.at, &c.hook.priority
	}
	tx.conn.AddChain(declared)
}

func (tx *transaction) addRules(c chain) {
	for _, r := range c.rules {
		tx.conn.AddRule(&nftables.Rule{Table: table(), Chain: chainNamed(c.name), Exprs: r})
	}
	tx.size += len(c.rules)
}

func (tx *transaction) add(set string, els []nftables.SetElement) {
	tx.send(tx.conn.SetAddElements, set, els)
}

func (tx *transaction) remove(set string, els []nftables.SetElement) {
	keys := make([]nftables.SetElement, len(els))
	for i, el := range els {
		keys[i].Key = el.Key
	}
	tx.send(tx.conn.SetDeleteElements, set, keys)
}

func (tx *transaction) send(queue func(*nftables.Set, []nftables.SetElement) error, set string, els []nftables.SetElement) {
	// A list past 64 KiB overflows its length field, and is cut short without an error.
	const perMessage = 200
	for chunk := range slices.Chunk(els, perMessage) {
		tx.err = errors.Join(tx.err, queue(&nftables.Set{Table: table(), Name: set, HasTimeout: true}, chunk)) // or an element's would be left out
	}
	tx.size += len(els)
}

func (tx *transaction) removeEntries(entries []firewall.Entry) {
	for set, els := range bySet(entries) {
		tx.remove(set.name(), els)
	}
}

func (tx *transaction) addEntries(entries []firewall.Entry) {
	for set, els := range bySet(entries) {
		tx.add(set.name(), els)
	}
}

func bySet(entries []firewall.Entry) map[entrySet][]nftables.SetElement {
	sets := map[entrySet][]nftables.SetElement{}
	for _, e := range entries {
		sets[setOf(e)] = append(sets[setOf(e)], elementOf(e))
	}
	return sets
}
