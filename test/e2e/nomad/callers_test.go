//go:build e2e && linux

package nomad_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/wait"
)

// callers keep calling while a test changes the cluster.
type callers struct {
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu sync.Mutex
	// rounds counts each caller's calls that went as they should.
	rounds   []int
	failures error
}

func newCallers(t *testing.T) *callers {
	c := &callers{}
	c.ctx, c.stop = context.WithCancel(context.Background())
	t.Cleanup(func() {
		c.stop()
		c.running.Wait()
	})
	return c
}

func (c *callers) repeat(call func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := len(c.rounds)
	c.rounds = append(c.rounds, 0)
	c.running.Go(func() {
		for err := error(nil); err == nil && wait.For(c.ctx, 50*time.Millisecond); {
			err = call()
			c.mu.Lock()
			c.rounds[i], c.failures = c.rounds[i]+1, errors.Join(c.failures, err)
			c.mu.Unlock()
		}
	})
}

// check waits until every caller has made another whole call, and fails if any ever went wrong.
func (c *callers) check(t *testing.T) {
	t.Helper()
	c.mu.Lock()
	before := append([]int{}, c.rounds...)
	c.mu.Unlock()
	lab.Eventually(t, "the callers", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for i, rounds := range before {
			if c.failures == nil && c.rounds[i] < rounds+2 {
				return errors.New("one is still calling")
			}
		}
		return nil
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	must(t, c.failures)
}

// refuse adds callers whose every call must be dropped.
func (c *callers) refuse(from *lab.Host, addresses ...string) {
	for _, address := range addresses {
		c.repeat(func() error { return dropped(from, address) })
	}
}

// allow adds callers that keep one connection to a task, and make a new one for each round too.
func (c *callers) allow(t *testing.T, from *lab.Host, addresses ...string) {
	for _, address := range addresses {
		lasting, err := dialAtOnce(from, address)
		must(t, err)
		t.Cleanup(func() { _ = lasting.Close() })
		c.repeat(func() error {
			fresh, err := dialAtOnce(from, address)
			if err == nil {
				err = errors.Join(askOn(fresh), fresh.Close(), askOn(lasting))
			}
			if err != nil {
				return fmt.Errorf("at %s, %s calling %s: %w", time.Now().Format(time.TimeOnly), from.Name, address, err)
			}
			return nil
		})
	}
}

// dialAtOnce fails if the first packet got no answer. Unlike a short timeout,
// that shows a port which was closed for a moment, however slow the machine is.
func dialAtOnce(from *lab.Host, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience/2)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	var info *unix.TCPInfo
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err == nil {
		if failed := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }); failed != nil {
			err = failed
		}
	}
	if err == nil && info.Total_retrans > 0 {
		err = errors.New("the first packet was dropped")
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func askOn(conn net.Conn) error {
	_, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: task\r\n\r\n")
	if err := errors.Join(err, conn.SetReadDeadline(time.Now().Add(lab.Patience/2))); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return errors.Join(err, resp.Body.Close())
}
