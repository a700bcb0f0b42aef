// Package gate bounds what connections can hold of a server: its file
// descriptors, and its memory before their caller is known.
//
// At a bound it closes an old connection instead of refusing the new one, which
// may be an admin's.
package gate

import (
	"container/list"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/berth/berth/api"
)

const (
	// UnknownBytes is how much all unknown callers together may have sent.
	UnknownBytes = 64 << 20
	// connectionBytes is what a connection counts for before it has sent anything.
	connectionBytes = 4 << 10
	// nobody holds the connections whose caller is unknown. No token has this name.
	nobody = ""
)

// Gate counts the connections of any number of listeners.
type Gate struct {
	limit int

	mu   sync.Mutex
	open int
	// closable has each token's connections, oldest first, unless the gate spares them.
	closable map[string]*list.List
	// unknown is the sum of the connections' sent.
	unknown int
}

// New returns a gate for this many connections. Zero means as many as leave
// the rest of the process, such as an embedded etcd, its file descriptors.
func New(limit int) *Gate {
	if limit == 0 {
		files := syscall.Rlimit{Cur: 1024}
		_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // else the usual limit holds
		most := int(min(files.Cur, 1<<30))
		limit = most - min(most/2, 2048)
	}
	return &Gate{limit: limit, closable: map[string]*list.List{}}
}

// Listen returns a listener whose connections pass the gate.
func (g *Gate) Listen(l net.Listener) net.Listener { return listener{l, g} }

type listener struct {
	net.Listener
	gate *Gate
}

func (l listener) Accept() (net.Conn, error) {
	for {
		accepted, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if c := (&conn{Conn: accepted, gate: l.gate}); l.gate.admit(c) {
			c.charge(connectionBytes)
			return c, nil
		}
		_ = accepted.Close() // nothing was said on it
	}
}

// admit makes room for a connection at the cost of the token that has the most.
// It fails only if all the others are spared.
func (g *Gate) admit(c *conn) bool {
	g.mu.Lock()
	var victim *conn
	if g.open >= g.limit {
		most := 0
		for _, held := range g.closable {
			if held.Len() > most {
				most, victim = held.Len(), held.Front().Value.(*conn)
			}
		}
		if victim == nil {
			g.mu.Unlock()
			return false
		}
		g.forget(victim)
	}
	g.open++
	g.file(c, nobody)
	g.mu.Unlock()
	if victim != nil {
		_ = victim.Conn.Close() // its owner sees the error
	}
	return true
}

// file puts a connection among a holder's. The caller holds mu, as for unfile and forget.
func (g *Gate) file(c *conn, holder string) {
	if g.closable[holder] == nil {
		g.closable[holder] = list.New()
	}
	c.holder, c.place = holder, g.closable[holder].PushBack(c)
}

func (g *Gate) unfile(c *conn) {
	if c.place == nil {
		return
	}
	held := g.closable[c.holder]
	if held.Remove(c.place); held.Len() == 0 {
		delete(g.closable, c.holder)
	}
	g.unknown -= c.sent
	c.place, c.sent = nil, 0
}

// forget stops counting a connection that is being closed.
func (g *Gate) forget(c *conn) {
	if !c.closed {
		c.closed = true
		g.open--
		g.unfile(c)
	}
}

type conn struct {
	net.Conn
	gate *Gate
	// These are set under the gate's mu, and let most calls do without it.
	known, spared atomic.Bool

	// The gate's mu guards the rest.
	holder string
	place  *list.Element // nil if it is spared or closed
	sent   int           // while its caller is unknown
	closed bool
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.charge(n)
	return n, err
}

// charge counts bytes against an unknown caller. Past the bound, the oldest such connections are closed.
func (c *conn) charge(bytes int) {
	if c.known.Load() {
		return
	}
	g := c.gate
	var victims []*conn
	g.mu.Lock()
	if !c.known.Load() && !c.closed {
		c.sent, g.unknown = c.sent+bytes, g.unknown+bytes
	}
	for g.unknown > UnknownBytes {
		oldest := g.closable[nobody].Front().Value.(*conn)
		g.forget(oldest)
		victims = append(victims, oldest)
	}
	g.mu.Unlock()
	for _, victim := range victims {
		_ = victim.Conn.Close() // its owner sees the error
	}
}

func (c *conn) Close() error {
	c.gate.mu.Lock()
	c.gate.forget(c)
	c.gate.mu.Unlock()
	return c.Conn.Close()
}

// CloseWrite lets net/http end a refusal so that the caller can still read it.
func (c *conn) CloseWrite() error {
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		return tcp.CloseWrite()
	}
	return nil
}

// NetConn returns the connection that was accepted, as a tls.Conn's does.
func (c *conn) NetConn() net.Conn { return c.Conn }

// RemoteAddr leads back to the connection, since gRPC gives a handler nothing else of it.
func (c *conn) RemoteAddr() net.Addr { return remoteAddr{c.Conn.RemoteAddr(), c} }

type remoteAddr struct {
	net.Addr
	conn *conn
}

// Know says whose token has been shown on the connection from this address. The
// connections of admins, adapters and agents are spared from then on.
func Know(remote net.Addr, token api.Token) {
	from, gated := remote.(remoteAddr)
	c, spare := from.conn, token.Role == api.RoleAdmin || token.Role == api.RoleAdapter || token.Has(api.RoleNode)
	if !gated || c.spared.Load() || c.known.Load() && !spare {
		return
	}
	c.gate.mu.Lock()
	defer c.gate.mu.Unlock()
	if c.closed || c.spared.Load() {
		return
	}
	c.gate.unfile(c)
	c.known.Store(true)
	if c.spared.Store(spare); !spare {
		c.gate.file(c, token.Name)
	}
}

// Charge counts memory that the connection from this address makes the server
// hold, beyond what it has sent, if its caller is unknown.
func Charge(remote net.Addr, bytes int) {
	if from, gated := remote.(remoteAddr); gated {
		from.conn.charge(bytes)
	}
}
