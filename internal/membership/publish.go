package membership

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/internal/disk"
)

// Files tell the commands on a joined host how to reach its servers. Only the token is private.
type Files struct{ Servers, CA, Token string }

func publishedIn(runDir string) Files {
	dir := filepath.Join(runDir, "cluster")
	return Files{filepath.Join(dir, "servers"), filepath.Join(dir, "ca.pem"), filepath.Join(dir, "token")}
}

// Published finds the files. A server has none while it works, since its commands then ask that server.
func Published() (Files, bool) {
	for _, dir := range disk.RunDirs() {
		if _, err := os.Stat(publishedIn(dir).Servers); err == nil {
			return publishedIn(dir), true
		}
	}
	return Files{}, false
}

// Publish writes the files now and after each change, or removes those of an earlier run.
func (h *Host) Publish() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.publishing = true
	return h.publish()
}

// SetServerDown has the commands on a server's host ask the other servers, or its own again.
func (h *Host) SetServerDown(down bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.down != down {
		h.down = down
		_ = h.publish() // Publish has reported a run directory that cannot be written
	}
}

func (h *Host) publish() error {
	files, r := publishedIn(disk.RunDirs()[0]), h.record
	switch {
	case !h.publishing:
		return nil
	case r.Cluster.ID == "" || r.Seat.IsValid() && !h.down:
		return os.RemoveAll(filepath.Dir(files.Servers))
	}
	return errors.Join(
		os.MkdirAll(filepath.Dir(files.Servers), 0o755),
		disk.Replace(files.CA, 0o644, []byte(r.Cluster.CA)),
		disk.Replace(files.Token, 0o600, []byte(r.Secret+"\n")),
		disk.Replace(files.Servers, 0o644, []byte(strings.Join(urls(r.Cluster.Servers), "\n")+"\n")),
	)
}
