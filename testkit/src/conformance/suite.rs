//! The list of scenarios, as a macro that makes tests of them. A scenario runs only if it is listed
//! here, after the name of the file that defines it.

/// Makes tests of the conformance suite's scenarios for a [`Target`](crate::conformance::Target).
///
/// - `conformance!(T, [groups])` makes the whole suite, under each collector.
/// - `conformance!(only [groups] for T)` makes only the listed groups, under each collector.
/// - `conformance!(without_engine [groups] for T)` makes the listed groups, and the scenarios that
///   a backend with no kernels and no collector can run.
///
/// The groups hold the scenarios that apply to some backends only. The [crate] documentation lists
/// them.
#[macro_export]
macro_rules! conformance {
    (without_engine [$($group:ident),*] for $target:ty) => {
        $crate::conformance!(@anywhere Immediate $target);
        $($crate::conformance!(@group $group Immediate $target);)*
    };
    (only $groups:tt for $target:ty) => {
        $crate::conformance!(@only immediate Immediate $target, $groups);
        $crate::conformance!(@only stream_ordered StreamOrdered $target, $groups);
        $crate::conformance!(@only default_stream DefaultStream $target, $groups);
        $crate::conformance!(@only side_stream SideStream $target, $groups);
    };
    // Arms that start with `@` are internal. This one makes a module with the listed groups, under
    // one collector.
    (@only $module:ident $kind:ident $target:ty, [$($group:ident),*]) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $($crate::conformance!(@group $group $kind $target);)*
        }
    };
    ($target:ty, $groups:tt) => {
        $crate::conformance!(@under immediate Immediate $target, $groups);
        $crate::conformance!(@under stream_ordered StreamOrdered $target, $groups);
        $crate::conformance!(@under default_stream DefaultStream $target, $groups);
        $crate::conformance!(@under side_stream SideStream $target, $groups);
        // The scenarios below run under one collector only. This one takes gibibytes of memory, and
        // the collector has no part in it.
        $crate::conformance!(@tests StreamOrdered $target, arrays:
            an_array_past_four_gibibytes_has_the_right_tail_or_is_refused);
        // This one holds only for the stream-ordered collector. The others let no stream reuse a
        // block until its uses have completed.
        $crate::conformance!(@tests StreamOrdered $target, memory:
            a_stream_splits_and_merges_large_blocks_that_it_has_in_flight);
        // These are slow on devices that are emulated in software. `testkit/tests/moves.rs` runs
        // them under the other collectors, on the simulator.
        $crate::conformance!(@tests StreamOrdered $target, moves:
            a_full_pool_with_every_other_block_freed_has_room_for_one_large_array
            a_large_block_that_others_have_split_can_be_had_again
            defragmenting_returns_the_holes_and_follows_earlier_work
            defragmenting_does_not_wait_for_a_stalled_stream_or_for_its_caller
            an_allocation_moves_other_arrays_and_does_not_wait_for_a_stalled_stream
            threads_work_on_while_their_arrays_move
            cold_arrays_spill_and_unchanged_ones_are_copied_out_once
            a_sweep_a_little_larger_than_the_limit_moves_little
            a_command_whose_own_arrays_do_not_fit_is_refused
            threads_that_each_need_most_of_the_memory_take_turns
            an_executable_replays_after_its_arrays_and_constants_have_moved);
        $crate::conformance!(@tests StreamOrdered $target, ranges:
            a_few_failures_among_thousands_of_pages_spoil_no_other
            marks_move_with_a_cache_that_is_spilled_and_restored);
    };
    // Makes a module with the scenarios that run under every collector, for one collector.
    (@under $module:ident $kind:ident $target:ty, [$($group:ident),*]) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $crate::conformance!(@anywhere $kind $target);
            $crate::conformance!(@tests $kind $target, order:
                a_stalled_reader_of_a_slice_sees_it_after_every_handle_is_dropped
                a_write_waits_for_every_reader
                a_second_read_sees_a_write_in_between
                a_read_back_has_the_value_at_its_call
                threads_that_submit_crosswise_lose_no_update);
            $crate::conformance!(@tests $kind $target, ranges:
                work_on_other_pages_passes_a_stalled_stream
                views_that_share_one_element_keep_their_order
                streams_that_write_neighbouring_bytes_lose_none
                a_failure_marks_only_its_bytes_until_they_are_overwritten
                an_execution_follows_and_fails_with_only_the_pages_that_it_reads
                a_dropped_cache_outlives_the_work_on_each_of_its_pages);
            $crate::conformance!(@tests $kind $target, memory:
                memory_outlives_the_stream_that_uses_it
                a_timeout_frees_nothing_and_a_later_wait_succeeds
                memory_and_lent_owners_return_while_the_program_sleeps
                peak_memory_is_bounded_on_a_slow_stream
                run_ahead_is_bounded_in_commands_and_in_bytes
                an_allocation_waits_for_pending_frees
                an_allocation_takes_whichever_pending_free_ends_first
                a_waiting_allocation_takes_memory_that_is_freed_meanwhile
                small_arrays_do_not_pin_a_large_freed_block
                sizes_in_rotation_soon_need_no_driver_call
                out_of_memory_comes_after_the_hook_and_leaves_the_client_usable
                with_collection_off_garbage_waits_for_a_collect);
            $crate::conformance!(@tests $kind $target, room:
                a_task_can_wait_for_the_bound_in_bytes
                a_task_can_wait_for_the_memory_of_dropped_arrays
                a_task_that_waits_for_memory_notices_a_later_drop
                a_task_can_wait_while_a_busy_array_is_spilled);
            $crate::conformance!(@tests $kind $target, arrays:
                views_share_their_buffer
                arrays_move_between_memory_spaces
                scalars_empty_arrays_and_empty_launches_work
                bad_arguments_are_named_and_change_nothing
                a_deleted_array_is_refused_but_issued_work_still_sees_it);
            $crate::conformance!(@tests $kind $target, views:
                a_kernel_takes_bytes_that_are_viewed_as_its_dtype);
            $crate::conformance!(@tests $kind $target, callbacks:
                callbacks_run_in_stream_order
                callbacks_and_destructors_may_use_the_runtime
                a_callback_may_launch_into_a_full_queue
                a_callback_does_not_wait_for_frees_behind_it);
            $crate::conformance!(@tests $kind $target, executables:
                random_graphs_give_the_results_of_eager_launches
                an_execution_keeps_its_place_though_everything_is_dropped
                one_executable_runs_from_many_threads_and_streams
                a_donated_input_becomes_the_output_after_its_earlier_uses
                a_refused_execution_takes_no_donation
                graphs_work_with_scalars_empty_arrays_and_no_nodes
                a_graph_runs_on_another_client_from_bytes_or_says_why_not);
            $crate::conformance!(@tests $kind $target, graph_callbacks:
                callbacks_get_what_was_sent_then_and_none_for_tokens_and_gaps
                a_callback_is_called_again_each_time_that_its_channels_are_used
                a_callback_that_fails_or_returns_the_wrong_thing_fails_its_execution_alone
                a_blocked_callback_outlives_its_executable_and_delays_only_its_dependants
                a_graphs_callback_may_execute_but_cannot_wait_for_its_own_output);
            $crate::conformance!(@tests $kind $target, segments:
                weights_of_twice_the_limit_run_as_held_arrays_or_as_constants
                written_arrays_and_temporaries_may_each_exceed_the_limit
                outputs_of_twice_the_limit_move_only_once_each_way
                a_node_whose_own_arrays_exceed_the_limit_is_named
                random_graphs_give_the_same_results_in_segments);
            $crate::conformance!(@tests $kind $target, graph_control:
                a_graph_views_bytes_as_wider_elements_if_they_are_aligned
                held_arrays_are_used_in_place_and_in_order
                one_graph_serves_every_start_and_length_within_its_bounds
                counted_loops_nest_and_their_indices_are_scalars
                loops_and_branches_follow_the_data_and_block_nobody
                a_failure_ends_a_loop_and_marks_what_it_would_have_written
                a_close_lets_a_queued_branch_finish
                an_endless_loop_delays_no_other_stream_and_is_abandoned_at_close);
            $crate::conformance!(@tests $kind $target, lifecycle:
                the_process_exits_with_global_arrays_and_queued_work);
            $($crate::conformance!(@group $group $kind $target);)*
        }
    };
    // The scenarios that every backend can run, because they need no kernel and none of the
    // engine's statistics or settings.
    (@anywhere $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, order:
            a_recycled_block_keeps_its_old_uses_on_another_stream
            a_stream_can_wait_for_a_future_of_another_client
            each_execution_stream_id_has_its_own_stream);
        $crate::conformance!(@tests $kind $target, memory:
            changing_the_source_of_an_upload_has_no_effect);
        $crate::conformance!(@tests $kind $target, room: a_task_can_wait_for_room_in_a_full_stream);
        $crate::conformance!(@tests $kind $target, arrays:
            every_dtype_survives_put_fill_copy_and_read
            copies_and_fills_work_at_any_byte_offset_and_length
            fills_and_copies_keep_their_order_in_every_memory_space
            a_size_that_overflows_is_refused);
        $crate::conformance!(@tests $kind $target, views:
            a_view_as_another_dtype_reads_and_writes_the_same_bytes
            an_array_is_unique_without_clones_or_views_even_in_flight);
        $crate::conformance!(@tests $kind $target, callbacks:
            blocked_callbacks_delay_only_their_dependants
            a_failed_callback_is_reported_once_and_the_stream_goes_on
            a_callback_cannot_wait_for_what_is_behind_it
            callbacks_that_wait_crosswise_do_not_hang
            a_callback_may_wait_for_stalled_work_that_is_not_behind_it);
        $crate::conformance!(@tests $kind $target, collectives:
            collectives_keep_stream_order_though_their_arrays_are_dropped);
        $crate::conformance!(@tests $kind $target, lifecycle:
            queued_work_finishes_after_every_handle_is_dropped
            close_refuses_new_work_and_waits_for_the_old
            an_array_keeps_its_client_running);
    };
    // The optional groups, one arm each.
    (@group two_devices $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, optional:
            copies_between_devices_keep_their_order);
        $crate::conformance!(@tests $kind $target, executables:
            replicas_run_on_their_own_devices_or_none_does);
    };
    (@group aliasing $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, optional:
            an_alias_is_the_owners_memory_until_its_uses_end);
        $crate::conformance!(@tests $kind $target, views:
            a_view_of_an_alias_must_be_aligned_and_stays_read_only);
    };
    (@group no_aliasing $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, optional: an_alias_is_refused_and_not_copied);
    };
    (@group exports $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, optional:
            an_export_waits_for_the_write_and_pins_past_a_delete);
        $crate::conformance!(@tests $kind $target, optional:
            a_writable_export_follows_earlier_reads);
        $crate::conformance!(@tests $kind $target, views:
            an_array_is_not_unique_while_it_is_exported);
        $crate::conformance!(@tests $kind $target, ranges:
            an_export_of_a_page_follows_only_the_work_on_that_page);
        $crate::conformance!(@tests $kind $target, executables:
            an_exported_array_cannot_be_donated_until_it_is_released);
        $crate::conformance!(@tests $kind $target, moves:
            an_array_whose_address_is_known_never_moves
            an_array_moves_again_once_its_export_is_released);
    };
    (@group library_calls $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, library_calls:
            a_library_call_keeps_its_place_though_everything_is_dropped
            a_library_call_that_fails_marks_its_outputs_alone
            a_library_call_may_block_and_use_the_runtime
            a_graph_makes_its_library_calls_at_every_execution
            a_library_call_in_a_loop_gets_each_iterations_arguments);
        $crate::conformance!(@tests $kind $target, segments:
            a_library_call_in_a_segment_gets_its_arguments_on_the_device);
    };
    (@group clock $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, timing:
            timestamps_measure_the_device_and_not_the_host
            a_recording_has_each_kernel_without_its_wait
            a_recording_has_the_kernels_of_a_loop);
    };
    (@group timed_library_calls $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, timing: a_recording_times_library_calls);
    };
    (@group limits $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, limits:
            the_stated_limits_on_workgroups_are_the_enforced_ones
            the_stated_limits_on_arrays_are_the_enforced_ones);
    };
    (@group device_loss $kind:ident $target:ty) => {
        $crate::conformance!(@tests $kind $target, optional:
            a_lost_device_fails_each_future_once_and_keeps_its_memory);
        $crate::conformance!(@tests $kind $target, executables:
            a_lost_device_fails_executions_and_releases_their_callbacks);
    };
    // Makes a `#[test]` for each of the named scenarios, all of which are in the module `$file`.
    (@tests $kind:ident $target:ty, $file:ident: $($scenario:ident)*) => {$(
        #[test]
        fn $scenario() {
            $crate::conformance::run::<$target>(
                concat!(module_path!(), "::", stringify!($scenario)),
                $crate::conformance::CollectorKind::$kind,
                |case| $crate::conformance::$file::$scenario(case),
            );
        }
    )*};
}
