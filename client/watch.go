package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// WatchOptions narrow a watch and observe its interruptions.
type WatchOptions struct {
	api.WatchFilter
	// OnError, if set, is told why the watch broke before it is opened again.
	OnError func(error)
	// Trim, if set, is given each event as it is read, and each part of a
	// snapshot before they are joined. It may take out what the watcher has no
	// use for, so that a large snapshot is never in memory whole.
	Trim func(*api.Event)
}

// Watch calls handle with a whole snapshot, and then with each change and
// ping. When the watch breaks it is opened again, on another server if there
// is one, and starts with a new snapshot, which is never older than what came
// before it in the same epoch.
//
// Watch returns when ctx ends, when handle returns an error, or when a server
// refuses the watch itself, for example for a revoked token.
func (c *Client) Watch(ctx context.Context, opts WatchOptions, handle func(api.Event) error) error {
	query := params("node", opts.Node)
	if opts.NoClaims {
		query.Set("claims", "false")
	}
	if opts.Access {
		query.Set("access", "true")
	}
	path := "/v1/watch?" + query.Encode()
	var untried []string
	for failures := 0; ; failures++ {
		if len(untried) == 0 {
			untried = c.current().servers.order()
		}
		server := untried[0]
		untried = untried[1:]
		var handleErr error
		err := c.watchOnce(ctx, server, failures/len(c.route.Load().servers.urls), path, opts.Trim, func(e api.Event) error {
			if e.Type != api.EventSnapshot {
				failures, untried = 0, nil
			}
			handleErr = handle(e)
			return handleErr
		})
		if handleErr != nil {
			return handleErr
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		f, retry := errors.AsType[*failure](err)
		if !retry {
			return err
		}
		if opts.OnError != nil {
			opts.OnError(f.err)
		}
		c.route.Load().servers.failed(server, f)
		if !wait.For(ctx, backoff((failures+1)/len(c.route.Load().servers.urls))) {
			return ctx.Err()
		}
	}
}

func (c *Client) watchOnce(ctx context.Context, server string, round int, path string, trim func(*api.Event), handle func(api.Event) error) error {
	const patience = 3 * api.PingInterval
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(patience, func() { cancel(fmt.Errorf("nothing came for %s", patience)) })
	defer silence.Stop()

	body, err := c.stream(ctx, cancel, server, round, path, "application/x-ndjson")
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	lines := jsontext.NewDecoder(body)
	var parts api.Objects
	for {
		var e api.Event
		silence.Reset(patience)
		stop := c.leaveIfHung(ctx, server, api.PingInterval, 2*probeAfter, cancel)
		err := json.UnmarshalDecode(lines, &e)
		stop()
		if err != nil {
			return &failure{err: fmt.Errorf("the watch on %s ended: %w", server, err)}
		}
		silence.Stop() // a slow handler is not a silent server
		if trim != nil {
			trim(&e)
		}
		if e.Type == api.EventSnapshot {
			if parts.Append(e.Objects); e.More {
				continue
			}
			e.Objects, parts = parts, api.Objects{}
		}
		if err := handle(e); err != nil {
			return err
		}
	}
}
