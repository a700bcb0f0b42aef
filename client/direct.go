package client

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// maxDirectBody is small enough to be sent whole before the reply is read. A
// larger body could block while a server that refuses it has stopped reading.
const maxDirectBody = 8 << 10

// direct makes small calls to one server, each on the caller's own goroutine.
// An http.Transport passes a call through two more goroutines, which takes about
// a third of the caller's time. It still carries streams and large bodies.
type direct struct {
	address string
	tls     *tls.Config // nil without TLS
	// prefix comes before a request's path, and headers after it.
	prefix, headers string

	mu   sync.Mutex
	idle []*connection // the longest idle first
	// sweep is running while there are idle connections.
	sweep *time.Timer
}

type connection struct {
	net.Conn
	// socket is Conn, less any TLS.
	socket    net.Conn
	replies   *bufio.Reader
	request   []byte // kept for its memory
	idleSince time.Time
}

// newDirect returns nil for a host that takes more than plain text to name.
func newDirect(server *url.URL, token string, config *tls.Config) *direct {
	if !plain(server.Host) || strings.Contains(server.Host, "%") {
		return nil
	}
	d := &direct{
		address: net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), map[string]string{"http": "80", "https": "443"}[server.Scheme])),
		prefix:  server.EscapedPath(), headers: " HTTP/1.1\r\nHost: " + server.Host + "\r\nUser-Agent: berth\r\n",
	}
	if token != "" {
		d.headers += "Authorization: Bearer " + token + "\r\n"
	}
	if server.Scheme == "https" {
		d.tls = cmp.Or(config, &tls.Config{}).Clone()
		d.tls.ServerName = cmp.Or(d.tls.ServerName, server.Hostname())
	}
	return d
}

// plain reports whether the text can stand in a request's head as it is.
func plain(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

func (d *direct) takes(r request, body []byte) bool {
	return d != nil && len(body) <= maxDirectBody && plain(r.path)
}

// call sends a request, and returns the whole reply.
func (d *direct) call(ctx context.Context, timeout time.Duration, r request, body []byte) (reply, error) {
	deadline := time.Now().Add(timeout)
	conn, err := d.connection(ctx, deadline)
	if err != nil {
		return reply{}, err
	}
	_ = conn.SetDeadline(deadline) // it fails only on a closed connection, as then does the write
	stop := context.AfterFunc(ctx, func() { _ = conn.socket.Close() })
	conn.request = d.appendRequest(conn.request[:0], r, body)
	answer, reusable, err := conn.exchange()
	if stop() && reusable {
		d.keep(conn)
	} else {
		_ = conn.socket.Close()
	}
	if err != nil && ctx.Err() != nil {
		return reply{}, context.Cause(ctx)
	} else if err != nil {
		d.closeIdle(time.Now()) // they lead the same way
	}
	return answer, err
}

func (d *direct) appendRequest(b []byte, r request, body []byte) []byte {
	for _, text := range [...]string{r.method, " ", d.prefix, r.path, d.headers} {
		b = append(b, text...)
	}
	if body != nil {
		b = append(b, "Content-Type: application/json\r\n"...)
	}
	if r.method != http.MethodGet {
		b = append(strconv.AppendInt(append(b, "Content-Length: "...), int64(len(body)), 10), "\r\n"...)
	}
	return append(append(b, "\r\n"...), body...)
}

func (c *connection) exchange() (_ reply, reusable bool, _ error) {
	if _, err := c.Write(c.request); err != nil {
		return reply{}, false, err
	}
	return nextReply(c.replies)
}

// connection returns one that is idle and still open, or else a new one.
func (d *direct) connection(ctx context.Context, deadline time.Time) (*connection, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	for conn := d.take(); conn != nil; conn = d.take() {
		if quiet(conn.socket) {
			return conn, nil
		}
		_ = conn.socket.Close()
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	socket, err := dialer().DialContext(ctx, "tcp", d.address)
	if err != nil {
		return nil, err
	}
	conn := &connection{Conn: socket, socket: socket}
	if d.tls != nil {
		ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		secure := tls.Client(socket, d.tls)
		if err := secure.HandshakeContext(ctx); err != nil {
			_ = socket.Close()
			return nil, err
		}
		conn.Conn = secure
	}
	conn.replies = bufio.NewReader(conn.Conn)
	return conn, nil
}

func (d *direct) take() (conn *connection) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if last := len(d.idle) - 1; last >= 0 {
		conn = d.idle[last]
		d.idle = slices.Delete(d.idle, last, last+1)
	}
	return conn
}

func (d *direct) keep(conn *connection) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.idle) == maxIdle {
		_ = conn.socket.Close()
		return
	}
	conn.idleSince, d.idle = time.Now(), append(d.idle, conn)
	d.scheduleSweep()
}

func (d *direct) scheduleSweep() {
	if d.sweep == nil && len(d.idle) > 0 {
		d.sweep = time.AfterFunc(time.Until(d.idle[0].idleSince.Add(idleTimeout)), func() { d.closeIdle(time.Now().Add(-idleTimeout)) })
	}
}

// closeIdle closes the connections that have been idle since a time, or longer.
func (d *direct) closeIdle(since time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	old := 0
	for ; old < len(d.idle) && !d.idle[old].idleSince.After(since); old++ {
		_ = d.idle[old].socket.Close()
	}
	d.idle = slices.Delete(d.idle, 0, old)
	if d.sweep != nil {
		d.sweep.Stop()
		d.sweep = nil
	}
	d.scheduleSweep()
}
