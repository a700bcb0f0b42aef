package gate

import (
	"errors"
	"net"
	"slices"
	"testing"

	"github.com/berth/berth/api"
)

// endless is a connection that always has more to read.
type endless struct {
	net.Conn
	closed bool
}

func (e *endless) Read(p []byte) (int, error) { return len(p), nil }
func (e *endless) RemoteAddr() net.Addr       { return &net.TCPAddr{} }
func (e *endless) Close() error {
	e.closed = true
	return nil
}

// site is a listener that offers one connection for each call of dial.
type site struct {
	net.Listener
	gate    *Gate
	all     []*endless
	offered bool
}

func (s *site) Accept() (net.Conn, error) {
	if s.offered {
		return nil, errors.New("nobody else is calling")
	}
	s.offered, s.all = true, append(s.all, &endless{})
	return s.all[len(s.all)-1], nil
}

// dial returns the server's end, or nil if it was refused. The token is named after its role, and "" shows none.
func (s *site) dial(role api.Role) net.Conn {
	s.offered = false
	c, err := s.gate.Listen(s).Accept()
	if err == nil && role != "" {
		Know(c.RemoteAddr(), api.Token{Name: string(role), Role: role})
	}
	return c
}

func (s *site) expectClosed(t *testing.T, want ...int) {
	t.Helper()
	var got []int
	for i, c := range s.all {
		if c.closed {
			got = append(got, i)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("connections %v are closed, want %v", got, want)
	}
}

func TestWhoMakesRoomForANewConnection(t *testing.T) {
	const admin, node, workload, reader = api.RoleAdmin, api.RoleNode, api.RoleWorkload, api.RoleReader
	for name, c := range map[string]struct {
		callers []api.Role
		closed  []int
	}{
		"nobody, while there is room":             {[]api.Role{"", workload, node, ""}, nil},
		"the oldest of a flood without a token":   {[]api.Role{reader, "", "", "", admin, ""}, []int{1, 2}},
		"the token that has the most":             {[]api.Role{"", reader, workload, workload, admin}, []int{2}},
		"never an agent, however many it has":     {[]api.Role{node, node, node, reader, admin}, []int{3}},
		"the newcomer, if all others are trusted": {[]api.Role{node, node, admin, api.RoleAdapter, ""}, []int{4}},
	} {
		t.Run(name, func(t *testing.T) {
			s := &site{gate: New(4)}
			for _, role := range c.callers {
				s.dial(role)
			}
			s.expectClosed(t, c.closed...)
		})
	}
}

func TestAClosedConnectionLeavesItsRoomOnce(t *testing.T) {
	s := &site{gate: New(1)}
	first := s.dial(api.RoleAdmin)
	_, _ = first.Close(), first.Close()
	s.dial(api.RoleAdmin)
	s.dial(api.RoleAdmin)
	s.expectClosed(t, 0, 2)
}

func TestOnlyUnknownCallersShareABoundOnWhatTheySend(t *testing.T) {
	s, half := &site{gate: New(10)}, make([]byte, UnknownBytes/2)
	known, first, second := s.dial(api.RoleReader), s.dial(""), s.dial("")
	for _, c := range []net.Conn{known, known, known, first} {
		_, _ = c.Read(half)
	}
	s.expectClosed(t)
	Charge(second.RemoteAddr(), len(half))
	s.expectClosed(t, 1)
	Know(second.RemoteAddr(), api.Token{Name: "w", Role: api.RoleWorkload})
	_, _ = s.dial("").Read(half)
	s.expectClosed(t, 1)
}
