package server

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
)

// Peer is the other end of a connection. A server without an admin token goes
// by the user who has that end.
type Peer struct {
	// token is what its user may do without showing one.
	token         func() api.Token
	local, remote net.Addr
}

// PeerAt returns the peer of the connection that has these addresses.
func PeerAt(local, remote net.Addr) Peer {
	return Peer{sync.OnceValue(func() api.Token { return localToken(local, remote) }), local, remote}
}

// isThisProcess reports whether the connection never left the process.
func (p Peer) isThisProcess() bool {
	return p.remote != nil && (p.remote.Network() == "pipe" || p.remote.Network() == "bufconn")
}

// localToken makes root and this process's user admins, and all others readers.
// A reader's name has a space, so no stored token has it.
func localToken(local, remote net.Addr) api.Token {
	server, serverErr := netip.ParseAddrPort(local.String())
	caller, callerErr := netip.ParseAddrPort(remote.String())
	if serverErr != nil || callerErr != nil {
		return unknownUser()
	}
	switch uid, known := socketOwner(caller, server); {
	case !known:
		return unknownUser()
	case uid == 0 || uid == os.Geteuid():
		return adminToken()
	default:
		return api.Token{Name: fmt.Sprint("uid ", uid), Role: api.RoleReader}
	}
}

func adminToken() api.Token  { return api.Token{Name: api.AdminToken, Role: api.RoleAdmin} }
func unknownUser() api.Token { return api.Token{Name: "an unknown user", Role: api.RoleReader} }

// isLocalReader reports whether a token stands for a user who showed none.
func isLocalReader(t api.Token) bool { return strings.Contains(t.Name, " ") }

func onlyReads(caller api.Token, rt route) error {
	return api.Errorf(api.CodeForbidden, "this server has no token file, so %s %s is only for root and the server's own user, uid %d, and the caller is %s; use sudo, or have them make you a token: berth token create",
		rt.method, rt.path, os.Geteuid(), caller.Name)
}

// ownerByLsof is socketOwner for systems other than Linux. Unless it runs as
// root, lsof shows only its own user's sockets, so root's then has no known owner.
func ownerByLsof(program string, from, to netip.AddrPort) (uid int, known bool) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	// It also fails if it could not read some other process, so only its output counts.
	output, _ := exec.CommandContext(ctx, program, "-nPw", "-Fun", fmt.Sprint("-iTCP:", from.Port())).Output()
	user := ""
	for line := range strings.Lines(string(output)) {
		switch field, value := line[0], strings.TrimSpace(line[1:]); {
		case field == 'p':
			user = ""
		case field == 'u':
			user = value
		case field == 'n' && value == from.String()+"->"+to.String():
			uid, err := strconv.Atoi(user)
			return uid, err == nil
		}
	}
	return 0, false
}
