// Package membership is what a host knows of the cluster that it has joined:
// its credential, the servers and their CA.
package membership

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// Record is what is saved, in one file.
type Record struct {
	Node   string `json:"node"`
	Secret string `json:"secret"`
	// Cluster is zero until the servers have accepted the secret.
	Cluster api.Cluster `json:"cluster,omitzero"`
	// Invites are the secrets of those that it has used. A unit's flags may still have one.
	Invites []string `json:"invites,omitempty"`
	// Seat is the address of the host's own server, if it has one. Joining is set until that has a vote.
	Seat    api.ServerAddress `json:"seat,omitzero"`
	Joining bool              `json:"joining,omitzero"`
}

// IsOnlyServer reports whether the cluster has this host's server, and no other.
func (r Record) IsOnlyServer() bool {
	return !r.Joining && slices.Equal(r.Cluster.Servers, []api.ServerAddress{r.Seat})
}

// Host keeps a Record. It is safe for concurrent use.
type Host struct {
	dir string
	// settings are made of the record.
	settings atomic.Pointer[client.Settings]

	mu     sync.Mutex
	record Record
	// publishing is set once this host's commands are to be told of changes.
	publishing bool
	// down is set while the host's own server is.
	down bool
}

// Open reads the record in a data directory. It is empty if there is none.
func Open(dataDir string) (*Host, error) {
	h := &Host{dir: filepath.Join(dataDir, "cluster")}
	data, err := os.ReadFile(h.file())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) { // whoever makes the directory tells of the latter
		return h, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &h.record)
	}
	if err == nil {
		err = h.connect()
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w; if it is damaged, remove it, and join again with the line of: berth invite --node NODE", h.file(), err)
	}
	return h, nil
}

// Dir is the folder of the host's files. Only its owner can enter it.
func (h *Host) Dir() string { return h.dir }

func (h *Host) file() string { return filepath.Join(h.dir, "host.json") }

// Record returns the present record.
func (h *Host) Record() Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.record
}

// Joined reports whether the host is in a cluster.
func (h *Host) Joined() bool { return h.Record().Cluster.ID != "" }

// Update changes the record, and saves it. If that fails, the change lasts as long as the process.
func (h *Host) Update(change func(*Record)) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(&h.record)
	data, err := json.Marshal(h.record)
	if err = cmp.Or(err, h.connect(), os.MkdirAll(h.dir, 0o700)); err == nil {
		err = errors.Join(disk.Replace(h.file(), 0o600, data), h.publish())
	}
	return err
}

// connect works out the settings. The host's own server comes first, and the other hosts spread over all.
func (h *Host) connect() error {
	r := h.record
	if r.Cluster.ID == "" {
		return nil
	}
	roots, err := pki.ParsePool("the cluster's CA", []byte(r.Cluster.CA))
	if err != nil {
		return err
	}
	servers := slices.Clone(r.Cluster.Servers)
	rand.Shuffle(len(servers), func(i, j int) { servers[i], servers[j] = servers[j], servers[i] })
	if own := slices.Index(servers, r.Seat); own > 0 {
		servers[0], servers[own] = servers[own], servers[0]
	}
	h.settings.Store(&client.Settings{Servers: urls(servers), Token: r.Secret, TLS: &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots}})
	return nil
}

// URL is that of a server's API.
func URL(server api.ServerAddress) string { return "https://" + server.String() }

func urls(servers []api.ServerAddress) (list []string) {
	for _, address := range servers {
		list = append(list, URL(address))
	}
	return list
}

// Config is that of a client with the credential of a joined host, which follows the servers and the CA.
func (h *Host) Config() client.Config {
	return client.Config{Follow: func() client.Settings { return *h.settings.Load() }}
}

// Follow learns of servers that come and go, and of a new CA, until ctx ends.
func (h *Host) Follow(ctx context.Context, log *slog.Logger) {
	berth, err := client.New(h.Config())
	if err != nil {
		return // the caller's own client has said why
	}
	defer berth.Close()
	for refused := false; ctx.Err() == nil; {
		known := h.Record().Cluster
		now, err := berth.Cluster(ctx, known.Tag)
		if api.CodeOf(err) == api.CodeUnauthenticated && !refused {
			log.Error("the servers do not know this host's credential; join again with the line of: berth invite --node " + h.Record().Node)
		}
		refused = api.CodeOf(err) == api.CodeUnauthenticated
		switch {
		case err != nil:
			wait.For(ctx, time.Second)
		case now.Tag != known.Tag:
			log.Info("the cluster has changed", "servers", now.Servers, "newCA", now.CA != known.CA)
			if err := h.Update(func(r *Record) { r.Cluster = now }); err != nil {
				log.Error("cannot save that; after a restart this host may not find the servers", "error", err)
			}
		}
	}
}
